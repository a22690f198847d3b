-- One row is a date, with how many of its known devices conform, drift, or were not judged.
-- The gate, `summary`, the page, `runs` and the metrics all take their counts from here.
-- Earlier releases stored some untargeted devices as conforming, so `presence` decides first.
SELECT
    run_date,
    count(*) FILTER (presence = 'compared' AND conforms) AS conforming,
    count(*) FILTER (presence = 'compared' AND NOT conforms) AS drifting,
    count(*) FILTER (presence NOT IN ('compared', 'gone')) AS not_judged,
    count(*) FILTER (presence = 'silent') AS silent,
    count(*) FILTER (presence = 'absent') AS absent,
    count(*) FILTER (presence = 'rejected') AS rejected,
    count(*) FILTER (presence = 'untargeted') AS untargeted,
    conforming + drifting AS judged,
    judged + untargeted AS seen,
    judged + untargeted + silent AS documents,
    conforming / nullif(judged + untargeted, 0) AS seen_conforming_share
FROM $devices
GROUP BY run_date
