"""Browser tests of one run's pages: buffered and lossy rounds, lanes, the detail pane, the keyboard and the map."""

import re

from playwright.sync_api import expect

from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, MANAGER_NODE_NAME
from tests.cellfed.traces.scripted import append_trace
from tests.cellfed.viewer.test_several_cells import get_center_x

SUBNODES = ["s1", "s2", "s3", "s4"]


def open_script(page, open_run, write_records, query, subnodes=SUBNODES, scenario="", rounds_csv=None, round_count=0):
    run = open_run(subnodes, round_count, query=None)
    append_trace(run.path, subnodes, write_records)
    run.scenario.write_text(scenario)
    if rounds_csv:
        run.rounds.write_text(rounds_csv)
    page.goto(f"{open_run.url}?run={run.path.name}&{query}")
    return run


def record_training(script, subnode, start_s, training_s, iterations=2):
    fields = {"start_s": start_s, "training_s": training_s, "uplink_s": 0.5, "iterations": iterations}
    script.trace.record_event("LocalTraining", "S21", subnode, **fields)


def record_positions(script, x_m):
    columns = {"serving": [0, 1], "x_m": x_m, "y_m": [0, 0], "received_dbm": [-60, -70], "sinr_db": [20, 5]}
    script.trace.record_event(
        "Positions", "", CENTRAL_NODE_NAME, cells=2, radius_m=50, subnodes=["s1", "s2"], **columns
    )


def record_handover(script, subnode, outcome):
    fields = {"source": 0, "target": 1, "cause": "a3", "outcome": outcome, "reason": "no response"}
    script.trace.record_event("Handover", "", MANAGER_NODE_NAME, [subnode], **fields)


def test_buffered_round_shows_stale_lost_and_busy_uploads_across_rounds(page, open_run):
    def write_records(script):
        trace = script.trace
        trace.round = 1
        trace.record_event("Selection", "", CENTRAL_NODE_NAME, SUBNODES)
        for subnode, training_s in zip(SUBNODES, (0.5, 2.5, 1.5, 7), strict=True):
            record_training(script, subnode, 0, training_s)
        script.record_uplink(pb.LocalModelUpload(), "S22", "s1")
        trace.record_event("Aggregation", "S23", MANAGER_NODE_NAME, ["s1"])
        trace.round = 2
        trace.record_event("Selection", "", CENTRAL_NODE_NAME, [], subnodes=["s1"], busy=SUBNODES[1:])
        trace.record_event("UploadLost", "S22", CENTRAL_NODE_NAME, ["s3"], tries=1)
        script.record_uplink(pb.LocalModelUpload(), "S22", "s2")
        trace.record_event("Aggregation", "S23", MANAGER_NODE_NAME, ["s2"], staleness=[1])

    scenario = '[federation]\ntiming = "buffered"\n[attack]\nkind = "ipm"\nsubnodes = ["s4"]'
    open_script(page, open_run, write_records, "view=rounds", SUBNODES, scenario, "round,emulated_s\n1,1\n2,3\n")
    expect(page.locator(".headline")).to_have_text(
        "This buffered round took 2 s. Uploads: 1 aggregated, 1 lost, 1 in flight."
    )
    bars = page.get_by_label("Timeline").get_by_role("link")
    expect(bars.locator("text:last-child")).to_have_text(["lost", "1 stale", "in flight, attacker"])
    expect(page.locator("#run")).to_contain_text("1 attacker (ipm)")
    round_box, stale_box = (box.bounding_box() for box in (page.locator("rect.waiting"), bars.nth(1).locator("g")))
    assert abs(stale_box["width"] - 1.5 * round_box["width"]) < 2
    assert abs(round_box["x"] - stale_box["x"] - round_box["width"] / 2) < 2
    bars.last.locator("text").first.click()
    expect(page.locator(".answers")).to_contain_text(re.compile("instruction of round 1.*Attacker", re.DOTALL))


def test_last_round_shows_its_lost_upload_and_not_the_fine_tuning(page, open_run):
    def write_records(script):
        script.trace.round = 1
        script.trace.record_event("Selection", "", CENTRAL_NODE_NAME, ["s1", "s2"])
        record_training(script, "s1", 0, 0.5)
        record_training(script, "s2", 0, 1.5)
        script.trace.record_event("UploadLost", "S22", CENTRAL_NODE_NAME, ["s1"], tries=1)
        script.record_uplink(pb.LocalModelUpload(), "S22", "s2")
        script.trace.record_event("Aggregation", "S23", MANAGER_NODE_NAME, ["s2"])
        record_training(script, "s1", 2, 20, iterations=None)
        script.trace.record_event("Finished", "", CENTRAL_NODE_NAME)

    open_script(page, open_run, write_records, "view=rounds", rounds_csv="round,emulated_s\n1,22\n")
    expect(page.locator(".headline")).to_contain_text(
        "2 subnodes trained in 2 s. The straggler is s2. Uploads: 1 aggregated, 1 lost."
    )
    expect(page.locator("rect.lost")).to_have_count(1)
    expect(page.get_by_text("fine-tuning of 1 subnode took 20 s")).to_be_visible()
    expect(page.get_by_label("Length of each round").locator("title")).to_have_text("round 1: 2 s")


def test_multicast_ends_at_the_lane_of_its_group_before_and_after_a_handover(page, open_run):
    subnodes = [f"s{number}" for number in range(24)]

    def write_records(script):
        script.record_downlink(pb.GroupNumber(groups=dict.fromkeys(subnodes[12:], 8)), "S501", subnodes[12:])
        script.record_downlink(pb.FederatedModelDelivery(), "S24", subnodes[:12], "multicast")
        script.record_downlink(pb.GroupNumber(groups={"s0": 8}), "S1102", ["s0"])
        script.record_downlink(pb.FederatedModelDelivery(), "S24", ["s0", *subnodes[12:]], "multicast")

    open_script(page, open_run, write_records, "mode=multicast", subnodes)
    expect(page.locator(".row .tip")).to_have_count(2)
    for tip, lane in zip(page.locator(".row .tip").all(), ("group 7", "group 8"), strict=True):
        assert abs(get_center_x(tip) - get_center_x(page.locator(".lane", has_text=lane))) < 6


def test_pane_lists_analog_senders_and_tabulates_the_inputs_of_a_selection(page, open_run):
    def write_records(script):
        columns = {"subnodes": ["s1", "s2"], "age_s": [1.5, 2], "sinr_db": [[3, 4], [5, 6]], "free_blocks": [0, 1]}
        script.trace.record_event("Selection", "", CENTRAL_NODE_NAME, ["s2"], **columns, granted={"block": [1]})
        script.trace.record_message(pb.AnalogSum(), 0, "S22", "s1", [CENTRAL_NODE_NAME], "analog", sources=SUBNODES)
        script.record_downlink(pb.NeighbourKeys(), "S22", ["s1"])

    open_script(page, open_run, write_records, "")
    expect(page.locator(".row", has_text="NeighbourKeys")).to_contain_text("stage 2, share keys")
    page.locator(".row", has_text="AnalogSum").click()
    expect(page.locator(".detail")).to_contain_text("froms1, s2, s3, s4")
    page.locator(".row", has_text="Selection").click()
    granted_table, input_table = page.locator(".detail table").all()
    expect(granted_table.locator("td")).to_have_text(["s2", "1"])
    expect(input_table.locator("th")).to_have_text(["subnode", "selected", "age_s", "sinr_db"])
    expect(input_table.locator("td")).to_have_text(["s1", "", "1.5", "3, 4", "s2", "yes", "2", "5, 6"])


def test_tab_keeps_following_and_leads_from_a_row_to_its_pane(page, open_run):
    run = open_run(query=None)
    with run.hold_lock():
        page.goto(f"{open_run.url}?run={run.path.name}")
        expect(page.locator(".row").last).to_be_in_viewport()
        scroll_top = page.locator(".ladder").evaluate("ladder => ladder.scrollTop")
        page.get_by_label("Follow").focus()
        for lane in page.locator(".lane").all():
            page.keyboard.press("Tab")
            expect(lane).to_be_focused()
        page.keyboard.press("Tab")
        expect(page.locator(".row:focus")).to_be_in_viewport()
        assert page.locator(".ladder").evaluate("ladder => ladder.scrollTop") == scroll_top > 0
        expect(page.get_by_label("Follow")).to_be_checked()
        page.keyboard.press("Enter")
        page.keyboard.press("Tab")
        expect(page.get_by_label("Close")).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator(".detail")).to_be_hidden()
        expect(page.locator(".row:focus")).to_have_count(1)


def test_tiles_chart_the_global_model_and_logged_figures(page, open_run):
    def write_records(script):
        script.trace.round = 3
        script.trace.record_event("Tuning", "", CENTRAL_NODE_NAME, reason="plateau", learning_rate=0.05)

    rounds_csv = "round,emulated_s,global_mean,client_drift\n1,1,0.9,\n2,2,0.75,4\n3,3,,2.5\n"
    open_script(page, open_run, write_records, "view=learning", rounds_csv=rounds_csv, round_count=3)
    expect(page.locator(".run-events")).to_contain_text(
        "Round 3. Training settings were chosen: plateau, learning rate 0.05"
    )
    for tile_text, final_value in (("of the global model", "0.75"), ("Client drift, logged", "2.5")):
        page.locator(".tile", has_text=tile_text).click()
        expect(page.locator(".tile[aria-pressed=true]")).to_contain_text(tile_text)
        expect(page.get_by_label("Metric by round").locator(".final")).to_have_text(final_value)


def test_live_map_follows_the_run_and_draws_the_picked_subnode_above_its_site(page, open_run):
    def write_first_round(script):
        script.record_round()
        record_positions(script, [0, 60])

    def write_second_round(script):
        script.trace.round = 2
        for _ in range(201):
            record_handover(script, "s1", "failed")
        script.trace.record_event("CellLost", "", MANAGER_NODE_NAME, cell=1, reason="its stream failed")
        script.trace.round = 1
        script.record_round()
        record_positions(script, [0, 80])

    run = open_script(page, open_run, write_first_round, "view=map", ["s1", "s2"], "[radio]")
    with run.hold_lock():
        expect(page.get_by_text("Cells in round 1")).to_be_visible()
        expect(page.locator(".site.lost")).to_have_count(0)
        page.get_by_label("Subnode").fill("s1")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Handovers of s1")).to_be_visible()
        append_trace(run.path, ["s1", "s2"], write_second_round)
        expect(page.get_by_text("Cells in round 2")).to_be_visible()
    expect(page.locator(".site.lost")).to_have_text("cell 1 (lost)")
    expect(page.locator(".ring")).to_have_count(0)
    expect(page.locator(".handovers li").first).to_contain_text("cell 0 to cell 1, event A3, failed: no response")
    expect(page.get_by_text("Only the latest 200 are listed")).to_be_visible()
    expect(page.locator(".site ~ .subnode.picked")).to_have_count(1)
    expect(page.get_by_role("link", name="Its messages")).to_have_attribute("href", re.compile("node=s1"))
