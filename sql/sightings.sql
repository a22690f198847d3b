-- One row is a date and a device that was seen or missed, with the last date before that compared it.
SELECT run_date, doc_id, seen, presence, seen_before AS last_seen, labels
FROM _history.all_devices
WHERE presence <> 'gone'
