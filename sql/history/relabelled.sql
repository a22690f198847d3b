-- One row is a device whose new labels bring it under one of `$whens`, those that have secrets.
WITH whens AS (
    SELECT row_number() OVER () AS number, map_entries(labels) AS wanted
    FROM unnest($whens::JSON::MAP(VARCHAR, VARCHAR[])[]) AS given(labels)
),

named AS (
    SELECT number, entry.key AS label, unnest(entry.value) AS value
    FROM (SELECT number, unnest(wanted) AS entry FROM whens)
),

-- There may be thousands of overrides, so a device meets only those that name a value it gained.
gained AS (
    SELECT doc_id, now, before, entry.key AS label, entry.value AS value
    FROM (
        SELECT doc_id, tonight.labels AS now, earlier.labels AS before, unnest(map_entries(now)) AS entry
        FROM documents AS tonight
        JOIN earlier_devices AS earlier USING (doc_id)
    )
    WHERE before[entry.key] IS DISTINCT FROM entry.value
)

SELECT DISTINCT doc_id
FROM gained
JOIN named USING (label, value)
JOIN whens USING (number)
WHERE list_bool_and([list_has_any(entry.value, [now[entry.key]]) FOR entry IN wanted])
    AND NOT list_bool_and([list_has_any(entry.value, [before[entry.key]]) FOR entry IN wanted])
