//! HAProxy's files. Were the same records to give other ones, an upgrade would reload every proxy.

use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;

use agent::proxy::Renders;
use engine::Engine;
use planner::proxy::render::Site;
use shared::base::units::Now;
use shared::haproxy::render::Render;
use state::records::Record;

use crate::whole::assert_whole;
use crate::{copy_of, sample, stores};

fn texts(render: &Render) -> BTreeMap<String, &str> {
    render.files().iter().map(|(name, file)| (name.to_string(), &**file.text())).collect()
}

#[test]
fn the_stored_fleet_gives_each_proxy_the_render_that_it_has() {
    let records = stores::records();
    // As a coordinator that starts just after the samples were taken.
    let mut now = Now::default();
    for record in &records {
        match record {
            Record::Counters(counters) => now.moment = counters.clock,
            Record::Event(event) => now.wall = now.wall.max(event.at),
            _ => {}
        }
    }
    let mut engine = Engine::new(records, 1);
    let _ = Engine::round(&mut engine, |_| now, |_, _| ControlFlow::<(), _>::Continue(Ok(())));
    let (fleet, mut renderer) = (engine.fleet(), engine.view().rollout.routing.renderer().clone());
    assert!(fleet.edges().count() > 0 && fleet.local_proxies().count() > 0);

    for node in fleet.edges().chain(fleet.local_proxies()) {
        let dir = format!("fleet/{}/proxy", node.name);
        let current = fs::read_link(sample(&dir).join("current")).unwrap();
        let copy = copy_of(&dir);
        std::os::unix::fs::symlink(&current, copy.path(&dir).join("current")).unwrap();
        let renders = Renders::open(&copy.path(&dir)).unwrap();
        let stored = renders.load(renders.current_folder().unwrap()).unwrap().render;
        let core = serde_json::from_str(texts(&stored)["00-main.json"]).unwrap();
        assert_whole(&node.name, &core, stored.core());
        for (index, shard) in stored.shards().iter().enumerate().filter(|(_, it)| !it.is_empty()) {
            let name = shared::haproxy::render::shard_stem(index) + ".json";
            assert_whole(&name, &serde_json::from_str(texts(&stored)[&name]).unwrap(), shard);
        }

        let written = renderer.render(Site::of(fleet, node));
        let (old, new) = (texts(&stored), texts(&written));
        for name in old.keys().chain(new.keys()) {
            assert_eq!(new.get(name), old.get(name), "{name} of {}", node.name);
        }
        assert_eq!(written.id(), stored.id());
    }
}
