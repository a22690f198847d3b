-- One row is a date and a problem, with the label that best explains the devices that it is open on
-- or, if there are none, its last ones. Every device is also counted once under no label, for totals.
WITH label_values AS (
    SELECT
        run_date,
        label,
        value,
        count(*) AS holders,
        max(count(*)) OVER (PARTITION BY run_date) AS fleet,
        count(*) OVER (PARTITION BY run_date, label) AS values_to_guess,
        count(DISTINCT label) OVER (PARTITION BY run_date) AS labels_to_guess
    FROM (
        SELECT run_date, unnest(list_append(map_keys(labels), NULL)) AS label, unnest(map_values(labels)) AS value
        FROM _history.all_devices
        WHERE presence <> 'gone' AND last_seen IS NOT NULL
    )
    GROUP BY run_date, label, value
),

of_problems AS (
    SELECT
        run_date,
        problem_id,
        label,
        value,
        count(*) AS in_both,
        max(count(*)) OVER (PARTITION BY run_date, problem_id, is_open) AS members
    FROM (
        SELECT *, unnest(list_append(map_keys(labels), NULL)) AS label, unnest(map_values(labels)) AS value
        FROM _history.all_devices
        JOIN _history.problem_devices USING (run_date, doc_id)
    )
    GROUP BY run_date, problem_id, is_open, label, value
    QUALIFY is_open = bool_or(is_open) OVER (PARTITION BY run_date, problem_id)
),

-- With the values that are hit hardest first, each row stands for its value and those before it.
-- Chance would give the first one's evidence in under 1 of 1,000 problems, and each further one's
-- in under 1 of 20, however many there are to guess.
scored AS (
    SELECT
        *,
        row_number() OVER so_far AS taken,
        sum(in_both) OVER so_far AS with_label,
        sum(holders) OVER so_far AS all_holders
    FROM of_problems
    JOIN label_values USING (run_date, label, value)
    WINDOW so_far AS (
        PARTITION BY run_date, problem_id, label ORDER BY in_both / holders DESC, holders DESC, value
    )
),

explaining AS (
    SELECT
        *,
        if(
            2 * with_label >= members
                AND with_label * (fleet - all_holders) >= 3 * (members - with_label) * all_holders,
            _history.evidence(with_label, all_holders, members, fleet)
                - taken * ln(20 * values_to_guess) - ln(50 * labels_to_guess),
            0
        ) AS score
    FROM scored
),

best AS (
    SELECT
        *,
        first_value({label: label, taken: taken, score: score}) OVER (
            PARTITION BY run_date, problem_id ORDER BY round(score, 6) DESC, label, taken
        ) AS winner
    FROM explaining
)

SELECT run_date, problem_id, label, list_sort(list(value)) AS label_values, max(with_label) AS with_label
FROM best
WHERE winner.score > 0 AND label = winner.label AND taken <= winner.taken
GROUP BY run_date, problem_id, label
