from tests.support.evaluation import train_and_evaluate


def test_every_checkpoint_is_scored_and_the_best_survives_kills_of_both(s3_store, tmp_path):
    train_and_evaluate(s3_store, tmp_path, kills=4, seed=0)
