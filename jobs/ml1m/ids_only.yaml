# `ranker.yaml` without its side tables and histories, to compare it with.
extends: ranker.yaml
run_dir: runs/ml1m/ids_only
data: {join: null}
features: {of_user: null, year: null, genres: null, liked: null, liked_genres: null, rated: null}
