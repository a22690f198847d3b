-- Losing fewer settings than this at once is never taken for an outage.
CREATE MACRO min_lost_settings() AS 5;
-- A group that has stopped voting keeps its targets for this long.
CREATE MACRO max_days_without_vote() AS 365;
-- A safe bound on the error of a few operations on doubles. The second term covers underflow.
CREATE MACRO max_rounding_error(magnitude) AS 1e-14 * magnitude + 1e-300;

CREATE MACRO unnumbered(path) AS if(contains(path, '/~#'), regexp_replace(path, '/~#[0-9]+', '/~#', 'g'), path);

-- Dates from before 0.11 do not list a target's type. Where the devices have strings, "4" is a string too.
CREATE MACRO likely_type(value, usual_type) AS CASE
    WHEN usual_type = 'string' THEN 'string'
    WHEN regexp_full_match(value, '-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?') THEN 'number'
    ELSE coalesce(
        MAP {'true': 'boolean', 'false': 'boolean', 'null': 'null', '{}': 'object', '[]': 'array'}[value], 'string'
    )
END;
