import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import chi2_contingency, norm

from pytest_datacourt.ml.scores import build_contingency_table, compute_association


@given(
    arrays(
        int, st.tuples(st.integers(2, 6), st.integers(2, 6)), elements=st.integers(1, 80), fill=st.nothing()
    )
)
def test_cramers_v_has_bergsma_correction(table):
    total, chi_squared = table.sum(), chi2_contingency(table, correction=False)
    corrected_phi_squared = max(0, chi_squared.statistic / total - chi_squared.dof / (total - 1))
    corrected_shape = [size - (size - 1) ** 2 / (total - 1) for size in table.shape]
    expected = np.sqrt(corrected_phi_squared / (min(corrected_shape) - 1))
    assert compute_association(table).cramers_v == pytest.approx(expected, abs=1e-6)


def test_z_approximates_exact_chi_squared_tail():
    table = np.array([[30, 10, 12], [12, 25, 14], [10, 12, 15]])
    assert compute_association(table).z == pytest.approx(norm.isf(chi2_contingency(table).pvalue), abs=0.1)


@pytest.mark.parametrize(
    "table", [[[0, 0], [0, 0]], [[5, 9], [0, 0]], [[1, 0], [0, 1]], [[20, 40], [10, 20]]]
)
def test_independent_or_degenerate_table_has_zero_v(table):
    assert compute_association(np.array(table)).cramers_v == 0


def test_empty_rows_and_columns_are_ignored():
    codes = np.repeat([0, 2], 50)
    assert compute_association(build_contingency_table(codes, codes, (4, 3))).cramers_v == pytest.approx(1)
