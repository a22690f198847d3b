-- One row is a wanted family, and whether its values show that it holds no secret: a flag, a short
-- number or a link only says something about one.
SELECT family, bool_and(
    type = 'boolean' OR type = 'number' AND length(value) < 4
    OR regexp_full_match(value, '(?i)true|false|yes|no|on|off|enabled|disabled|(https?:/)?(/[a-z][\w.#-]*){2,}/?')
)
FROM (
    SELECT family, unnest([target_type, observed_type]) AS type, unnest([target_value, observed_value]) AS value
    FROM leaves JOIN (FROM folded SEMI JOIN unnest($wanted::VARCHAR[]) wanted(family) USING (family)) USING (path)
)
WHERE type <> 'null' AND value <> ''
GROUP BY family
