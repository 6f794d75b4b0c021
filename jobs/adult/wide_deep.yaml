# Wide & Deep on UCI Adult (Becker and Kohavi, 1996), with crossed columns.
run_dir: runs/adult

data:
  train: data/adult/train.csv
  valid: data/adult/valid.csv
  columns: [age, workclass, fnlwgt, education, education_num, marital_status, occupation,
            relationship, race, sex, capital_gain, capital_loss, hours, country, income]
  missing: "?"
  label: income
  positive: [">50K", ">50K."]
  negative: ["<=50K", "<=50K."]

features:
  age: {kind: numeric, buckets: [18, 22, 25, 30, 35, 40, 45, 50, 55, 60, 65]}
  hours: {kind: numeric, buckets: 10}
  categories:
    columns: [workclass, education, marital_status, occupation, relationship, race, sex, country,
              capital_gain, capital_loss]
  education_occupation: {kind: cross, columns: [education, occupation], hash_size: 1000}
  age_education_occupation: {kind: cross, columns: [age, education, occupation], hash_size: 1000}

model:
  name: wide_deep
  dim: 8
  mlp: {widths: [100, 50]}

train: {batch_size: 256, epochs: 20}
tables: {replicate_up_to: 10000, l2: 0.0001}
validation: {patience: 2, plateau_factor: 0.1}
