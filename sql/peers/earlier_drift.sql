-- One row is a deviation that was open or waived after the date before, with the group of its device.
SELECT
    doc_id,
    [seen_labels[name] FOR name IN $1::VARCHAR[]] AS group_key,
    path,
    deviates,
    expected,
    target_type,
    target_value,
    observed_type,
    observed_value,
    coalesce(last_agreed, since + runs::INT - 1) AS last_agreed
FROM stored_drift
JOIN stored_devices USING (doc_id)
WHERE (deviates OR waiver IS NOT NULL) AND presence <> 'gone'
