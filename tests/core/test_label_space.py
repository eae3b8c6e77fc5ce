"""Mapping between label spaces, directly and in a study whose models have different classes."""

from pathlib import Path

import nets
import pytest
from helpers import read_results, run_test_study, write_modified_card

import advtransfer as at
from advtransfer.core.label_space import NO_CLASS, LabelSpace


def test_map_indices_to_matches_names_and_preserves_no_class():
    source = LabelSpace(3, ["Great_White_Shark", "n01440764", "cat"])
    destination = LabelSpace(2, ["n01440764 tench, Tinca tinca", "white shark, great white shark"])
    assert source.map_indices_to(destination).tolist() == [1, 0, NO_CLASS, NO_CLASS]


def test_surrogate_with_permuted_classes_is_mapped_by_name(project):
    reversed_module = nets.WrappedModule(at.load_model("a.yaml"), lambda logits: logits.flip(1))
    surrogate = at.Model(reversed_module, classes=nets.CLASSES[::-1], size=16)
    run_test_study("mapped", surrogates=surrogate, targeted=True, precision="fp32")
    run_test_study("baseline", targeted=True, precision="fp32")
    assert read_results("mapped")["prediction"].tolist() == read_results("baseline")["prediction"].tolist()
    assert "mapped by name" in Path("mapped/report.html").read_text()


def test_surrogate_with_disjoint_classes_attacks_its_own_prediction(project):
    card = write_modified_card("a.yaml", "disjoint.yaml", classes=list("wxyz"))
    assert run_test_study("disjoint", surrogates=card)["fooled"][0] == run_test_study("baseline")["fooled"][0] > 0
    assert "its own prediction" in Path("disjoint/report.html").read_text()
    assert "its own prediction" not in Path("baseline/report.html").read_text()


def test_disjoint_classes_are_rejected_for_targeted_surrogate_and_for_victim(project):
    card = write_modified_card("a.yaml", "disjoint.yaml", classes=list("wxyz"))
    with pytest.raises(at.InputError, match="targeted attack needs"):
        run_test_study(surrogates=card, targeted=True)
    with pytest.raises(at.InputError, match="has no class for the label"):
        run_test_study(victims=["b.yaml", card])
