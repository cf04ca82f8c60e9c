//! One poll of a group. `a` is the oldest node.

use kit::model::file;
use planner::controllers::groups::recycling::policy::{
    GroupNode, NodeHealth, RecycleLimits, decide,
};
use planner::controllers::groups::recycling::reasons::{Age, reason};
use shared::api::upkeep::{Reason, UpkeepState};
use shared::base::ids::NodeId;
use shared::base::schedule::Window;
use shared::base::text::joined;
use shared::base::units::{Period, Timestamp};
use shared::spec::group::{Quota, Recycle};

const LIMITS: RecycleLimits =
    RecycleLimits { desired: 3, surge: 1, unavailable: 0, window_is_open: true, removals: 10 };

/// Each word is a node: its state, then any of `+silent`, `+lost`, `+held`, `+replaced`, `+first` and `+now`.
/// Each word of the result is that node's next state, or why it waits.
fn outcome(nodes: &str, limits: RecycleLimits) -> String {
    let member = |(word, number): (&str, u8)| GroupNode {
        id: NodeId::from_bits(number.into()),
        name: char::from(b'a' + number).to_string().parse().unwrap(),
        born: Timestamp::default() + Period::seconds(number.into()),
        state: match word.split('+').next().unwrap() {
            "ok" => UpkeepState::DontWantDelete,
            "want" => UpkeepState::WantDelete,
            "detached" => UpkeepState::Detached,
            _ => UpkeepState::Deleting,
        },
        health: [
            ("+silent", NodeHealth::Unproven),
            ("+lost", NodeHealth::Lost),
            ("", NodeHealth::Good),
        ]
        .into_iter()
        .find(|(mark, _)| word.contains(mark))
        .unwrap()
        .1,
        is_paused: word.contains("+held"),
        is_replaced: word.contains("+replaced"),
        is_first: word.contains("+first"),
        ignores_window: word.contains("+now"),
    };
    let mut members: Vec<_> = nodes.split(' ').zip(0..).map(member).collect();
    let outcomes = decide(&members, limits);
    let shown =
        members.iter().map(|member| match outcomes.iter().find(|(id, _)| *id == member.id) {
            None => "-".into(),
            Some((_, Ok(state))) => state.to_string(),
            Some((_, Err(delay))) => format!("{delay:?}"),
        });
    let shown = joined(shown, " ");
    members.reverse();
    assert_eq!(decide(&members, limits), outcomes, "the order of the input matters");
    shown
}

#[test]
fn nodes_advance_oldest_first_within_surge_and_unavailable() {
    let closed = RecycleLimits { window_is_open: false, ..LIMITS };
    for (nodes, limits, expected) in [
        ("want want want", LIMITS, "detached Surge Surge"),
        ("detached want want", LIMITS, "Replacement Surge Surge"),
        ("detached want want ok", LIMITS, "ready_to_delete Surge Surge -"),
        ("deleting want want ok", LIMITS, "- Surge Surge -"),
        ("want want ok", LIMITS, "detached Surge -"),
        (
            "want want want want",
            RecycleLimits { desired: 4, surge: 0, unavailable: 2, ..LIMITS },
            "ready_to_delete ready_to_delete Surge Surge",
        ),
        (
            "want want want want want",
            RecycleLimits { desired: 5, surge: 3, unavailable: 1, ..LIMITS },
            "ready_to_delete detached detached Surge Surge",
        ),
        (
            "detached want ok ok",
            RecycleLimits { desired: 2, ..closed },
            "ready_to_delete Window - -",
        ),
        ("want want+now want", closed, "Window detached Window"),
        // A blip neither frees its surge room nor makes it a new node.
        ("detached+silent want want", LIMITS, "Health Surge Surge"),
        ("detached want want ok+silent", LIMITS, "Replacement Surge Surge -"),
        ("want want want+first", LIMITS, "Priority Priority detached"),
        // One that cannot go, or whose detach has failed, holds up no other.
        ("want want want+first+held", LIMITS, "detached Surge -"),
        ("want+held want want", LIMITS, "- detached Surge"),
        // A replacement that is left over is used, and no other is launched while it is unhealthy.
        ("want+replaced want want ok", LIMITS, "ready_to_delete Surge Surge -"),
        ("want+replaced want want ok+silent", LIMITS, "Replacement Surge Surge -"),
        ("want want want+lost", LIMITS, "Surge Surge ready_to_delete"),
        ("want want ok+lost", LIMITS, "Shortfall { healthy: 2 } Shortfall { healthy: 2 } -"),
        (
            "detached want want ok",
            RecycleLimits { removals: 0, ..LIMITS },
            "RemovalLimit RemovalLimit RemovalLimit -",
        ),
    ] {
        assert_eq!(outcome(nodes, limits), expected, "{nodes}");
    }
}

#[test]
fn a_percentage_rounds_up_for_surge_and_down_for_unavailable() {
    let quota: Quota = "15%\n".parse().unwrap();
    assert_eq!((quota.rounded_up(13), quota.rounded_down(13)), (2, 1));
    assert!("lots".parse::<Quota>().is_err());
}

fn rule(keys: &str) -> Recycle {
    file(&format!("[group.g.recycle]\n{keys}")).groups["g"].recycle.clone()
}

fn window(pattern: &str, zone: &str) -> Window {
    rule(&format!("window = \"{pattern}\"\ntimezone = \"{zone}\"")).window.unwrap()
}

#[test]
fn a_window_is_open_during_every_minute_that_matches_in_its_zone() {
    // 2 June 2026 is a Tuesday.
    for (pattern, zone, at, is_open) in [
        ("* 1-3 * * tue", "UTC", "2026-06-02T03:59:59Z", true),
        ("* 1-3 * * tue", "UTC", "2026-06-02T04:00:00Z", false),
        ("* * 15 * tue", "UTC", "2026-06-15T12:00:00Z", true),
        ("* * 15 * tue", "UTC", "2026-06-02T12:00:00Z", true),
        ("* * 15 * tue", "UTC", "2026-06-17T12:00:00Z", false),
        ("* * ? jun 0,6", "UTC", "2026-06-07T12:00:00Z", true),
        ("5/15 * * * *", "UTC", "2026-06-02T12:50:30Z", true),
        ("5/15 * * * *", "UTC", "2026-06-02T12:51:00Z", false),
        ("* 1 * * *", "Europe/Berlin", "2026-06-01T23:30:00Z", true),
        ("* 1 * * *", "Europe/Berlin", "2026-12-01T23:30:00Z", false),
        ("* 1 * * *", "europe/berlin", "2026-12-02T00:30:00Z", true),
    ] {
        assert_eq!(
            window(pattern, zone).is_open(at.parse().unwrap()),
            is_open,
            "{pattern} at {at}"
        );
    }
    let next = window("* 1-3 * * tue", "America/New_York")
        .opens_after("2026-06-03T00:00:00.5Z".parse().unwrap());
    assert_eq!(next, "2026-06-09T05:00:00Z".parse().ok());
}

#[test]
fn a_node_is_too_old_strictly_after_its_age_and_its_own_jitter() {
    let (rule, born) = (rule("older_than = \"20d\"\njitter = \"10h\""), Timestamp::default());
    for (name, age) in [("edge-07", "20d 7h"), ("edge-08", "20d 2h 18m")] {
        let (limit, age) =
            (born + age.parse().unwrap(), Age { name: &name.parse().unwrap(), born });
        let at = |now| reason(&rule, false, false, &age, now);
        assert_eq!([at(limit), at(limit + Period::milliseconds(1))], [None, Some(Reason::TooOld)]);
    }
}

#[test]
fn the_first_reason_that_applies_is_the_one() {
    let (age, now) = (
        Age { name: &"a".parse().unwrap(), born: Timestamp::default() },
        Timestamp::default() + Period::seconds(9),
    );
    for (keys, is_requested, is_outdated, expected) in [
        ("outdated = true", true, true, Reason::Requested),
        ("outdated = true", false, true, Reason::Outdated),
        ("outdated = true", false, false, Reason::TooOld),
        ("", false, true, Reason::TooOld),
    ] {
        assert_eq!(
            reason(
                &rule(&format!("older_than = \"1s\"\n{keys}")),
                is_requested,
                is_outdated,
                &age,
                now
            ),
            Some(expected)
        );
    }
}
