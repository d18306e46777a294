import pytest

import hookparallel as hp
from tests.placement.machines import GIB, model, planned, resting

MODEL, LAYER = model(), 1 / 32


def gib(text, **options):
    placement = planned(text, MODEL, **options)
    assert len({row.compute for row in placement.rows}) == 1
    return [resting(placement)[name] / GIB for name in ("cuda:0", "cuda:1", "cpu")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#cuda:0;4.0;cpu", (16, 0, 4)),
        ("#cuda:0;9.0;cuda:1", (11, 9, 0)),
        ("#cuda:0;14.0;cpu", (6, 0, 14)),
        ("#cuda:1;12.0;cpu", (0, 8, 12)),
        ("#cuda:0;4.0;cuda:1,cpu", (16, 4, 0)),
        ("cuda:0,2.5gb;cpu,*", (2.5, 0, 17.5)),
        ("cuda:0,500mb;cuda:1,3.0g;cpu,5gb*", (0.5, 3, 16.5)),
        ("cuda:0,25%;cpu,75%", (5, 0, 15)),
        ("cuda:0,8%;cuda:1,8%;cpu,4%", (8.03, 7.97, 4)),
        ("cuda:0,0.1;cpu,0.5", (4, 0, 16)),
        ("cuda:0,0.0207;cuda:1,0.1273;cpu,0.0808", (14.41, 3.03, 2.56)),
        ("cuda:0,4gb;cuda:1,2gb;cpu,*", (4.03, 1.97, 14)),
        ("cuda:0,60%;cuda:1,30%;cpu,10%", (12, 6, 2)),
        ("cuda:0,70%;cuda:1,30%", (14, 6, 0)),
        ("cuda:1,50%;cpu,50%", (0, 10, 10)),
        ("cuda:0,11gb;cuda:1,13gb;cpu,*", (11, 9, 0)),
        ("cuda:0,0.95;cuda:1,0.95;cpu,0.50", (15.19, 4.81, 0)),
        ("cuda:0,12gb;cuda:1,16gb", (12.03, 7.97, 0)),
        ("cuda:1,16gb;cuda:0,12gb", (4, 16, 0)),
        ("cuda:0,10gb;cuda:1,14.5gb;cpu,*", (10, 10, 0)),
        ("cuda:0,4gb", (4, 0, 16)),
        ("cuda:0,80%;cuda:1,80%", (10, 10, 0)),
        ("#cuda:0;25.0;cpu", (0, 0, 20)),
        ("cuda:0,4gb;cpu,*#cuda:0;9.0;cuda:1", (4, 0, 16)),
    ],
)
def test_bytes_per_device_are_distorchs(text, expected):
    assert gib(text) == pytest.approx(expected, abs=LAYER + 0.005)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((f"cuda:0,{size};cpu,*", (4, 0, 16)) for size in (" 4 GB", "4GiB", "4gigs", "4096mb")),
        (" CUDA:0 ,4gb; CPU, * ;\r\n", (4, 0, 16)),
        (" #cuda:0; 9; cpu", (11, 0, 9)),
        ("#cuda:0;9gb;cpu", (11, 0, 9)),
        ("cpu,*", (0, 0, 20)),
        ("cuda:0,50%;cpu,*", (10, 0, 10)),
        ("cuda:0,0.5;cpu,*", (8, 0, 12)),
        ("cuda:0,.5gb;cpu,*", (0.5, 0, 19.5)),
        ("cuda:0,4gb;cuda:1,1tb", (4, 16, 0)),
    ],
)
def test_what_is_evidently_meant(text, expected):
    assert gib(text) == pytest.approx(expected, abs=LAYER)


@pytest.mark.parametrize(
    ("text", "spot"),
    [
        ("cuda:1,30%", "at 'cuda:1,30%'"),
        ("cuda:0,0%;cpu,0%", "sum to zero"),
        ("cuda:0,-10%;cpu,110%", "at 'cuda:0,-10%'"),
        ("cuda:0,4gb;cuda:1,50%;cpu,*", "at 'cuda:1,50%'"),
        ("cuda:0,4gb;cuda:1,0.5;cpu,*", "at 'cuda:1,0.5'"),
        ("cuda:0,50%;cpu,0.5", "at 'cpu,0.5'"),
        ("cuda:0,2,5gb;cpu,*", "decimals take a point"),
        ("cuda:0,1e3mb;cpu,*", "at 'cuda:0,1e3mb'"),
        ("cuda:0,-1gb", "at 'cuda:0,-1gb'"),
        ("cuda:0,4gb,cuda:1,8gb", "parted by ';'"),
        ("cuda:0=4gb;cpu=*", "comma is missing"),
        ("cuda:0;4gb", "comma is missing"),
        ("cuda:0,4;cuda:1,8", "add 'gb'"),
        ("cuda:0,1.5", "add 'gb'"),
        ("cuda:0,4gb;cuda:0,2gb;cpu,*", "named twice"),
        ("0,4gb", "at '0'"),
        ("#cuda:0;-2;cpu", "at '-2'"),
        *((text, "after '#'") for text in ("", " ", "#", "#cuda:0")),
        ("cuda:7,4gb;cpu,*", "no cuda:7"),
        ("cpu,*;" * 1000, "at most 4096"),
    ],
    ids=lambda text: text[:30],
)
def test_what_distorch_gets_silently_wrong_is_an_error_at_the_spot(text, spot):
    with pytest.raises(hp.HookParallelError, match=spot):
        gib(text)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("#cuda:1;4.0;cuda:1", "donor_idle"),
        ("cuda:0,0.1;cuda:1,0.1", "allocation_suspect"),
        ("cuda:0,4gb;cuda:1,*;cpu,*", "allocation_suspect"),
        ("#cuda:1;18.0;cuda:0", "allocation_suspect"),
    ],
)
def test_what_is_doubtful_is_a_warning(text, warning, events):
    gib(text, on_event=events)
    assert warning in events.warnings
    with pytest.raises(hp.HookParallelError, match="strict"):
        gib(text, strict=True)


def test_an_overfilled_card_is_said(events):
    gib("#cuda:0;4.5;cpu", on_event=events)
    gib("#cuda:0;4.0;cpu", on_event=events)
    assert events.warnings == ["low_headroom", "allocation_suspect"]
    assert "cannot be installed" in events.named("allocation_suspect")[0]["message"]
