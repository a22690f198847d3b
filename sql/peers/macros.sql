CREATE MACRO unnumbered(path) AS if(contains(path, '/~#'), regexp_replace(path, '/~#[0-9]+', '/~#', 'g'), path);

-- Dates from before 0.11 do not list a target's type. Where the devices have strings, "4" is one too.
CREATE MACRO likely_type(value, usual_type) AS CASE
    WHEN usual_type = 'string' THEN 'string'
    WHEN regexp_full_match(value, '-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?') THEN 'number'
    ELSE coalesce(
        MAP {'true': 'boolean', 'false': 'boolean', 'null': 'null', '{}': 'object', '[]': 'array'}[value], 'string'
    )
END;
