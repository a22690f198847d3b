-- One row is a bundle that opens a problem. Its id is the date and a hash of one of its deviations.
-- Of the path only the first key goes in, as a later one may be named after a secret.
WITH opening AS (
    SELECT
        bundle,
        arg_min(number, lot) AS number,
        CASE
            WHEN 5 * count(*) FILTER (cause = 'target') >= 4 * count(*) THEN 'target'
            WHEN 5 * count(*) FILTER (cause = 'peers') >= 4 * count(*) THEN 'peers'
            WHEN 5 * count(*) FILTER (cause = 'device') >= 4 * count(*) THEN 'device'
            WHEN 5 * count(*) FILTER (cause = 'rules') >= 4 * count(*) THEN 'rules'
        END AS cause
    FROM assigned
    WHERE problem_id IS NULL
    GROUP BY bundle
),

named AS (
    SELECT
        bundle,
        opening.cause,
        strftime($run_date, 'P%y%m%d-') || left(md5(doc_id || split_part(path, '/', 2) || status), 4)
            AS name,
        row_number() OVER (PARTITION BY name ORDER BY doc_id, path) AS twin
    FROM changes
    JOIN opening USING (number)
)

SELECT bundle, cause, if(twin = 1, name, name || '-' || twin) AS problem_id
FROM named
