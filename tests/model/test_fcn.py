from sklearn.metrics import roc_auc_score

from tests.daily.days import rows_of_day
from tests.life import whole_life


def test_fcn_learns_and_is_updated_exported_and_served(tmp_path):
    _, scores = whole_life(tmp_path, "model.name=fcn")
    assert roc_auc_score(rows_of_day(3).click, scores) > 0.8
