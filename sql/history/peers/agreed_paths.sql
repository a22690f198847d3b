-- One row is a group and a path of one date's `peer_paths`, in a form that its leaves can be joined
-- with. Elements that a secret names are numbered anew in each document, so their numbers are
-- dropped. Where rows then fall together, as those of secret labels do, the least settled counts.
SELECT
    map_values(labels) AS peer_group,
    any_value(labels) AS labels,
    unnumbered(path) AS path,
    arg_max(agreed, coalesce(list_position(['present', 'nothing'], agreed), 0)) AS agreed,
    if(count(*) = 1, min(devices), NULL) AS peers,
    if(count(*) = 1, min(agreeing), NULL) AS agreeing
FROM ($peer_paths)
GROUP BY ALL
