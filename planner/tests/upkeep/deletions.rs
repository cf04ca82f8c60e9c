//! The limits on deletions, their status, and their results.

use kit::model::{Model, apply};
use planner::controllers::groups::{Deletions, Offer, Results, start_deletions};
use shared::api::plan::Destination;
use shared::api::status::Failure;
use shared::api::upkeep::Reason;
use shared::base::ids::{NodeId, Slot};
use shared::base::units::Moment;
use state::records::Admission;

/// `e0`… are empty, and `d0`… have a slot each.
fn fleet(tables: &str) -> Model {
    let names: Vec<_> =
        (0..12).flat_map(|number| [format!("e{number}"), format!("d{number}")]).collect();
    let mut model = Model::of(&names.join(" "));
    for number in 0..12 {
        model.put(&format!("s{number}"), "", &format!("1:d{number}"));
    }
    model.carry_out(apply(tables));
    model
}

/// Returns how many of each kind it took.
fn offer(
    model: &mut Model,
    empty: std::ops::Range<usize>,
    drained: std::ops::Range<usize>,
) -> (usize, usize) {
    let offer = |name: String, moves| Offer {
        node: model.node(&name).id,
        group: Default::default(),
        reason: Reason::Unneeded,
        moves,
    };
    let moves = |number| {
        vec![Destination {
            service: format!("s{number}").parse().unwrap(),
            slot: Slot(1),
            node: model.node("d11").id,
        }]
    };
    let empty: Vec<_> = empty.map(|number| offer(format!("e{number}"), Vec::new())).collect();
    let drained: Vec<_> =
        drained.map(|number| offer(format!("d{number}"), moves(number))).collect();
    let taken = start_deletions(&mut model.fleet, &empty, &drained);
    for offer in empty.iter().chain(&drained) {
        assert_eq!(
            model.fleet.node(offer.node).unwrap().admission == Admission::Cordoned,
            taken.contains(&offer.node)
        );
    }
    let count =
        |offers: &[Offer]| offers.iter().filter(|offer| taken.contains(&offer.node)).count();
    (count(&empty), count(&drained))
}

#[test]
fn deletions_start_within_the_total_draining_and_group_limits() {
    for (tables, (empty_before, drained_before), (empty, drained), expected) in [
        ("", (3, 0), (5, 4), (5, 1)),
        // Empty nodes do not starve a drain.
        ("", (3, 0), (9, 4), (6, 1)),
        ("", (0, 1), (2, 4), (2, 0)),
        ("[fleet]\nremovals = { total = 4, draining = 3 }", (0, 1), (5, 4), (1, 2)),
        ("[group.default]\nremovals = 2", (1, 0), (5, 0), (1, 0)),
    ] {
        let mut model = fleet(tables);
        offer(&mut model, 0..empty_before, 0..drained_before);
        assert_eq!(
            offer(
                &mut model,
                empty_before..empty_before + empty,
                drained_before..drained_before + drained
            ),
            expected,
            "{tables}"
        );
    }
}

#[test]
fn a_status_stays_as_it_was_taken() {
    let mut model = fleet("");
    offer(&mut model, 0..2, 0..1);
    let status = Deletions::of(&model.fleet);
    offer(&mut model, 2..4, 0..0);
    assert!(status.empty().eq(["e0", "e1"].map(|name| model.node(name).id)));
    assert!(status.drained().eq([model.node("d0").id]));
    assert!(status.recent_evictions().map(|(_, to)| to.service.as_str()).eq(["s0"]));
    assert_eq!(
        [&status, &Deletions::of(&model.fleet)].map(|status| status.count_in(&Default::default())),
        [3, 5]
    );
}

#[test]
fn results_are_read_with_their_newest_time_and_later_ones_survive_a_clearing() {
    let ([x, y], at, mut results) =
        ([1, 2].map(NodeId::from_bits), Moment::from, Results::default());
    assert_eq!(results.read(at(5)), (Default::default(), at(5)));
    results.record(at(10), x, Err(Failure::because("no")));
    results.record(at(20), x, Ok(()));
    let (read, newest) = results.read(at(25));
    assert_eq!((read, newest), ([(x, Ok(()))].into(), at(20)));
    results.record(at(30), y, Ok(()));
    results.clear_up_to(newest);
    assert_eq!(results.read(at(35)), ([(y, Ok(()))].into(), at(30)));
}
