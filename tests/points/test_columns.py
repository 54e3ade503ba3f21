"""Which column is which, and what its cells mean."""

import pandas as pd
import pytest

from sl_tracker import InputError, read_points

CORE = ["params", "tokens", "loss"]


@pytest.mark.parametrize(
    "text",
    [
        "# Params,Tokens seen,Validation Loss (nats)\n124M,2.5B,3.2",
        "Params (M),tokens_in_billions,val_loss\n124,2.5,3.2",
        "Params (M),D,loss\n0.124B,2.5e9,3.2",
        "n_params,FLOPs,final_loss\n124M,1.86e18,3.2",
        "N,Compute (PFLOPs),L\n124M,1860,3.2",
        "model/num_parameters,train/num_input_tokens_seen,train/loss,eval/loss\n124M,2.5B,9,3.2",
        "params,d,tokens,train_loss,loss,loss_c4\n124M,768,2.5B,9,3.2,8",
        "model size,n_params,D (×10⁹),loss\nsmall,124M,2.5,3.2",
        "non_embedding_params,images,loss\n124M,2.5B,3.2",
        "params,active_params,tokens,loss\n1B,124M,2.5B,3.2",
        "N,D,loss,val_loss,eval_loss\n124M,2.5B,3.2,3.2,",
        "N;D;loss\n124.000.000;2,500B;3,200\n125.000.000;2,5B;3,1",
    ],
)
def test_usual_headers(read_text, text):
    assert read_text(text).iloc[0][CORE].tolist() == pytest.approx([124e6, 2.5e9, 3.2])


@pytest.mark.parametrize(
    ("text", "params"),
    [
        ('N,D,loss\n"40,960",1M,3.2\n"1,300,000",1M,3.1', 40960),
        ('N,D,loss\n"40,960","12,582,912",3.2', 40960),
        ("N;D;loss\n40.960;1M;3,25", 40960),
        ("N;D;loss\n1.25B;9B;3,25\n1.125B;9B;3,3", 1.25e9),
    ],
)
def test_other_cells_settle_a_separator(read_text, text, params):
    assert read_text(text)["params"][0] == params


@pytest.mark.parametrize(
    ("row", "column", "message"),
    [
        ('"1,300",2B,3.1', "N", "1300 or 1.3; write it without"),
        ('3M,2B,"3,100"', "Val Loss", "3100 or 3.1"),
        ("3M,2B,0", "Val Loss", "above zero.*leave the cell empty"),
        ("3M,2B,-3.1", "Val Loss", "above zero"),
        ("3M,2B,about 3", "Val Loss", "not a number"),
        ("0,2B,3.1", "N", "above zero"),
        ("3M,inf,3.1", "D", "below"),
        ("350,2B,3.1", "N", "millions.*350M"),
        ("3M,2.5,3.1", "D", "billions.*2.5B"),
    ],
)
def test_a_wrong_cell_is_named_with_its_remedy(read_text, row, column, message):
    with pytest.raises(InputError, match=rf"runs\.csv, row 5, column '{column}': .*{message}"):
        read_text(f"Title\nN,D,Val Loss\n10M,2B,3.3\n\n{row}\n20M,2B,3.2\n")


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("N,D,loss\n124,2500000000,3.2\n7000,140000000000,2.2", "N"),
        ("N,D,loss\n124,2500,3.2\n760,15000,2.9", "N"),
        ("N,D,loss\n0.124,2.5,3.2\n7,140,2.2", "N"),
        ("N,tokens,loss\n124M,2500,3.2\n7B,140000,2.2", "tokens"),
        ("N,D,flops,loss\n124M,2.5B,1860,3.2\n7B,140B,5880000,2.2", "flops"),
        ("N,flops,loss\n124M,1860,3.2\n7B,5880000,2.2", "flops"),
    ],
)
def test_sizes_in_unstated_units_are_refused(read_text, text, column):
    with pytest.raises(InputError, match=f"column '{column}'.*looks like a size in"):
        read_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "N,D,loss\n500,20000,3.1\n53724,320000,2.1",
        "N,images,flops,loss\n25M,1000,2.4e13,0.41\n60M,50000,3.4e15,0.08",
        "params,tokens,loss\n11M,1000,0.41\n60M,50000,0.08",
        "N,D,loss\n1000,1M,3\n100k,1M,2.8\n10M,1B,2\n1B,1B,1.9",
        "N (count),D (count),loss\n12,100,0.5\n48,400,0.4",
    ],
)
def test_other_domains_pass(read_text, text):
    assert set(read_text(text)["left_out"]) == {""}


def test_a_rescaled_dataframe_is_read_with_a_warning(ladder):
    with pytest.warns(UserWarning, match="millions"):
        points = read_points(ladder.assign(params=ladder["params"] / 1e6))
    assert points["params"].tolist() == (ladder["params"] / 1e6).tolist()


@pytest.mark.parametrize("other", ["val_loss", "loss"])
def test_two_columns_that_could_be_the_loss(read_text, other):
    with pytest.raises(InputError, match=r"could both be the loss.*row 2.*--column '?loss="):
        read_text(f"N,D,loss,{other}\n1M,1B,3.0,3.3")


def test_a_choice_settles_it_for_good_and_loses_no_column(read_text):
    points = read_text("N,D,loss,Val Loss\n1M,1B,3.0,3.3", columns={"loss": "val loss"})
    assert points.iloc[0][["loss", "Val Loss", "original_loss"]].tolist() == [3.3, 3.3, 3.0]
    for columns in (None, {"loss": "Val Loss"}):
        pd.testing.assert_frame_equal(read_points(points, columns=columns), points)


def test_a_missing_column_lists_those_present(read_text):
    with pytest.raises(InputError, match=r"no column for loss.*'ppl'"):
        read_text("N,D,ppl\n1M,1B,20")
    with pytest.raises(InputError, match=r"no column 'bpb' to use as loss.*'ppl'"):
        read_text("N,D,ppl\n1M,1B,20", columns={"loss": "bpb"})


def test_experts_count_active_parameters_unless_told_otherwise(read_text):
    text = "params,active_params,flops,loss\n8B,1B,6e18,3\n1B,,6e18,3.1"
    points = read_text(text)
    assert points[["params", "total_params", "tokens"]].to_numpy().tolist() == [[1e9, 8e9, 1e9], [1e9] * 3]
    total = read_points(read_text(text, columns={"params": "params"}))
    assert total[["params", "tokens"]].to_numpy().tolist() == [[8e9, 1e9], [1e9, 1e9]]


def test_other_columns_keep_their_type(read_text):
    points = read_text("N;D;loss;acc;depth;ok;tag\n1M;1B;3,1;45,5%;2;TRUE;7b\n2M;1B;3;;4;FALSE;8b")
    assert points.iloc[0][["acc", "depth", "ok", "tag"]].tolist() == [0.455, 2, True, "7b"]


def test_the_callers_frame_is_not_changed(ladder):
    before = ladder.copy()
    points = read_points(ladder)
    points.loc[0, ["loss", "width", "seed"]] = 9
    pd.testing.assert_frame_equal(ladder, before)


@pytest.mark.parametrize("data", ["tokens", "D"])
def test_a_left_out_column_of_ones_own_does_not_change_how_the_rest_is_read(data):
    table = pd.DataFrame(
        {"study": "s", "run": ["a", "b"], "params": 8e9, data: [2e10, 4e10], "flops": [1.2e20, 2.4e20]}
    ).assign(loss=[2.5, 2.4], active_params=1e9, State=["finished", "crashed"], left_out="")
    points = read_points(table)
    assert points["params"].tolist() == [1e9, 1e9]
    assert points["tokens"].tolist() == [2e10, 4e10]
    assert points["left_out"].tolist() == ["", "unfinished: its status is crashed"]


def test_idle_experts_cost_no_flops_whichever_count_is_chosen():
    table = pd.DataFrame({"total_params": [8e9], "active_params": 1e9, "tokens": 2e10, "loss": 2.5})
    points = read_points(table, columns={"params": "total_params"})
    assert points[["params", "flops"]].iloc[0].tolist() == [8e9, 1.2e20]


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("params,d,loss\n124M,768,3.28\n350M,1024,2.97\n", "row 2, column 'd'"),
        ("N,D,C,loss\n124M,2B,1.5e18,3.3\n350M,7B,1.5e9,3\n760M,7B,3.2e19,2.9\n", "row 3, column 'C'"),
    ],
)
def test_a_width_is_not_taken_for_tokens_nor_a_slip_for_flops(tmp_path, text, place):
    (tmp_path / "runs.csv").write_text(text)
    with pytest.raises(InputError, match=place):
        read_points(tmp_path / "runs.csv")
