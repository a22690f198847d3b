# The job that the example crontab and DAG run. Paths are relative to this file.
name: pumps
inputs: export/{date}.jsonl
rules: rules.yaml
out: report
metrics: twindiff.prom
