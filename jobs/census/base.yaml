# What the Census-Income recipes share: the two tasks of the MMoE paper.
data:
  train: data/census/train.parquet
  valid: data/census/valid.parquet

tasks:
  high_income: {}
  never_married: {}

features:
  money:
    kind: numeric
    columns: [wage_per_hour, capital_gains, capital_losses, dividends]
    buckets: log_squared
  person:
    columns: [
      age, class_of_worker, industry_code, occupation_code, enrolled, industry, occupation, race,
      hispanic_origin, sex, union_member, unemployment_reason, employment, tax_filer,
      previous_region, previous_state, household_status, household_summary, migration_msa,
      migration_region, migration_within_region, same_house, migration_sunbelt, employer_size,
      parents_present, father_country, mother_country, own_country, citizenship, self_employed,
      veteran_questionnaire, veteran_benefits, weeks_worked, year,
    ]

model: {dim: 8, mlp: {widths: [128, 64]}, tower: {widths: [32]}}
train: {batch_size: 1024, epochs: 3}
tables: {lr: 0.05, initial_sum: 0}
resources: {workers: 2}
