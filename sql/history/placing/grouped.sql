-- One row is a deviation that has to be placed, with the `kind` that it shares with its group.
WITH loose AS NOT MATERIALIZED (
    SELECT *, floor(log(3, size)) AS scale FROM unsettled WHERE NOT stays
),

-- In the order of their sizes, a topic's readings start a new band where one is three times the last.
bands AS (
    SELECT topic, scale, sum(is_first::INT) OVER (PARTITION BY topic ORDER BY scale) AS band
    FROM (
        SELECT topic, scale,
            min(size) > 3 * lag(max(size), 1, 0) OVER (PARTITION BY topic ORDER BY scale) AS is_first
        FROM loose
        WHERE size IS NOT NULL
        GROUP BY topic, scale
    )
),

banded AS NOT MATERIALIZED (
    SELECT * REPLACE (coalesce(band, 0)::INT AS band) FROM loose LEFT JOIN bands USING (topic, scale)
),

-- A value has a group of its own if a problem is known by it, or ten share it. As readings and
-- setpoints often meet by chance, four fifths of them must.
shared_values AS (
    SELECT topic, band, value, value AS shared
    FROM banded
    GROUP BY topic, band, value
    QUALIFY count(*) >= 10 AND (
        NOT bool_or(is_number) OR 5 * count(*) >= 4 * sum(count(*)) OVER (PARTITION BY topic, band)
    )
    UNION
    SELECT topic, 0, value, value FROM traits
)

SELECT
    number, lot, doc_id, is_move, topic, shared, size, cause, moved_from, home,
    hash(topic, band, shared) AS kind
FROM banded
LEFT JOIN shared_values USING (topic, band, value)
