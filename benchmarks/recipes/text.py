"""Evaluate the unedited text recipes against scikit-learn's linear models on word and character TF-IDF.

Both files have the columns `text` and `label`. Several labels in one cell are separated by semicolons.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import pandas as pd
from minidl_commands import run_minidl
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

# The arguments of `init` for each recipe.
RECIPES = {"default": [], "scratch": ["--pretrained", "none"]}


def evaluate_minidl(recipe: str, train_path: Path, test_path: Path, metric: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "config.yaml")
        run_directory = Path(directory, "run")
        run_minidl("init", train_path, *RECIPES[recipe], "--out", config_path)
        training = run_minidl("train", config_path, "--out", run_directory)
        metrics = json.loads(run_minidl("eval", run_directory, test_path, "--json").stdout)
        megabytes = (run_directory / "best.safetensors").stat().st_size / 1e6
    print(
        f"minidl, {recipe}: {metric} {metrics[metric]:.4f}, "
        f"{training.cpu_seconds:.0f} CPU s for `train`, a model of {megabytes:.0f} MB",
        flush=True,
    )


def evaluate_tfidf(train: pd.DataFrame, test: pd.DataFrame, metric: str, has_spaces: bool) -> None:
    """Fit a linear SVM for accuracy, or a logistic regression for each label for the macro-averaged AUC."""
    start_seconds = time.process_time()
    vectorizer = make_union(
        TfidfVectorizer(analyzer="word", ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5) if has_spaces else (1, 3), sublinear_tf=True),
    )
    if metric == "accuracy":
        score = (
            make_pipeline(vectorizer, LinearSVC()).fit(train.text, train.label).score(test.text, test.label)
        )
    else:
        classifier = make_pipeline(vectorizer, OneVsRestClassifier(LogisticRegression()))
        classifier.fit(train.text, train.label.str.get_dummies(";"))
        score = roc_auc_score(test.label.str.get_dummies(";"), classifier.decision_function(test.text))
    print(f"TF-IDF: {metric} {score:.4f}, {time.process_time() - start_seconds:.0f} CPU s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train_path", type=Path)
    parser.add_argument("test_path", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--no-spaces", action="store_true", help="shorter character n-grams, for Japanese")
    options = parser.parse_args()
    train, test = (pd.read_csv(path, dtype=str) for path in (options.train_path, options.test_path))
    metric = "auc" if train.label.str.contains(";").any() else "accuracy"
    for recipe in options.recipes:
        evaluate_minidl(recipe, options.train_path, options.test_path, metric)
    evaluate_tfidf(train, test, metric, not options.no_spaces)


if __name__ == "__main__":
    main()
