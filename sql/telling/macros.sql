-- How well a label picks out a group of a fleet: the log-likelihood ratio of their two-by-two table.
-- Each cell has its count, and those of its row and its column.
CREATE OR REPLACE MACRO _history.evidence(in_both, holders, members, fleet) AS list_sum([
    cell[1] * ln(greatest(cell[1], 1) * fleet::DOUBLE / greatest(cell[2] * cell[3], 1))
    FOR cell IN [
        [in_both, holders, members],
        [holders - in_both, holders, fleet - members],
        [members - in_both, fleet - holders, members],
        [fleet - holders - members + in_both, fleet - holders, fleet - members]
    ]
]);

CREATE OR REPLACE MACRO _history.severity_rank(severity) AS
    CASE severity WHEN 'critical' THEN 3 WHEN 'minor' THEN 1 ELSE 2 END;

CREATE OR REPLACE MACRO _history.counted(number, thing) AS
    format('{:,} {}{}', number::BIGINT, thing, if(number = 1, '', 's'));

-- A positive number to four digits, with an exponent only where the zeros could not be counted.
CREATE OR REPLACE MACRO _history.figure(number) AS CASE
    WHEN number < 1e-9 OR number >= 1e15 THEN printf('%.4g', number)
    WHEN number >= 1000 THEN format('{:,}', round(number)::BIGINT)
    ELSE rtrim(rtrim(printf('%.12f', printf('%.4g', number)::DOUBLE), '0'), '.')
END;

-- Up to 80 characters of a value from `start` on. A string is in quotes, so that "1" is not 1.
CREATE OR REPLACE MACRO _history.excerpt(type, value, start) AS CASE
    WHEN value IS NULL THEN coalesce('an ' || type, 'absent')
    ELSE concat(
        if(type = 'string', '"', ''),
        if(start > 1, '…', ''),
        substring(value, start, 80),
        if(length(value) >= start + 80, '…', ''),
        if(type = 'string', '"', '')
    )
END;

-- DuckDB 1.1 checks a macro with NULLs for its arguments, so it needs the casts.
CREATE OR REPLACE MACRO _history.day(day, run_date) AS
    if(year(day::DATE) = year(run_date::DATE), strftime(day::DATE, '%m-%d'), day::VARCHAR);

-- What the peers of a device have where it deviates: "23 of its 24 peers have 4.5" or, if the target
-- is held, "its peers had 4.5 until 03-01". `whose` has `{}` where the word for them goes, and
-- `shown` is the target's value as the sentence is to have it. NULL if the target is not from peers.
CREATE OR REPLACE MACRO _history.majority(leaf, run_date, whose, shown) AS coalesce(
    replace(whose, '{}', 'peers') || CASE
        WHEN leaf.target_type IS NULL THEN if(leaf.observed_type IS NULL, ' had it', ' lacked it')
        WHEN leaf.target_value = '***' THEN if(leaf.observed_type IS NULL, ' had it', ' agreed')
        ELSE ' had ' || if(leaf.allowed > 0, 'about ', '') || shown
    END || ' until ' || _history.day(leaf.last_agreed, run_date),
    format('{:,} of ', leaf.agreeing) || replace(whose, '{}', format('{:,} peers', leaf.peers)) || CASE
        WHEN leaf.target_type IS NULL THEN if(leaf.observed_type IS NULL, ' have it', ' lack it')
        WHEN leaf.target_value = '***' THEN if(leaf.observed_type IS NULL, ' have it', ' share another')
        ELSE ' have ' || if(leaf.allowed > 0, 'about ', '') || shown
    END
);

-- Where the target of a row of the drift came from, for a table. NULL without layers or peers.
CREATE OR REPLACE MACRO _history.source_of(leaf) AS coalesce(
    _history.majority(
        leaf, leaf.run_date, 'its {}', _history.excerpt(nullif(leaf.target_type, 'string'), leaf.target_value, 1)
    ),
    leaf.target_source
);
