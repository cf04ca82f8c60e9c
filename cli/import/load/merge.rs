//! How a later definition joins an earlier one, for override files and for `extends`.

use std::collections::BTreeMap;

use super::forms::{PortMapping, VolumeMount, granted};
use super::node::{Content, MergeTag, Node};

/// `path` leads from the top of the file. A `!reset` stays in the result, since after an `extends`
/// it still has to meet the earlier files.
pub fn merge(earlier: &mut Node, later: Node, path: &[&str]) {
    let in_service = if let ["services", _, rest @ ..] = path { rest } else { &[] };
    let is_whole = matches!(
        in_service,
        ["command" | "entrypoint"] | ["healthcheck", "test"] | ["environment" | "ulimits", _]
    );
    if is_whole || later.tag.is_some() {
        *earlier = later;
        return;
    }
    match (&mut earlier.value, later.value) {
        (_, Content::Null) => {}
        (Content::Map(entries), Content::Map(more)) => {
            let places: BTreeMap<_, _> = entries.iter().map(|it| it.0.clone()).zip(0..).collect();
            for (key, node) in more {
                match places.get(&key) {
                    Some(&place) => merge(&mut entries[place].1, node, &[path, &[&*key]].concat()),
                    None => entries.push((key, node)),
                }
            }
        }
        (Content::List(items), Content::List(more)) => {
            let key = in_service.first().copied().unwrap_or_default();
            let mut places: BTreeMap<_, usize> = BTreeMap::new();
            for item in std::mem::take(items).into_iter().chain(more) {
                match identity(key, &item).map(|it| *places.entry(it).or_insert(items.len())) {
                    Some(place) if place < items.len() => items[place] = item,
                    _ => items.push(item),
                }
            }
        }
        (_, value) => *earlier = Node { position: later.position, value, tag: None },
    }
}

/// Two entries of a service's list that have the same are one. A faulty entry has none, and is
/// refused when it is read.
fn identity(key: &str, item: &Node) -> Option<String> {
    match key {
        "volumes" => Some(VolumeMount::read(item).ok()?.target),
        "ports" => Some(format!("{:?}", PortMapping::read(item).ok()?)),
        "secrets" | "configs" => Some(granted(key, item).ok()?.1),
        "env_file" => Some(item.get("path").unwrap_or(item).path().ok()?.to_string_lossy().into()),
        "devices" => {
            let text = item.get("target").unwrap_or(item).text().ok()?;
            Some(text.split(':').nth(1).unwrap_or(&text).into())
        }
        _ => item.text().ok(),
    }
}

pub fn remove_reset(node: &mut Node) {
    let stays = |node: &mut Node| {
        remove_reset(node);
        node.tag != Some(MergeTag::Reset)
    };
    match &mut node.value {
        Content::Map(entries) => entries.retain_mut(|(_, node)| stays(node)),
        Content::List(items) => items.retain_mut(stays),
        Content::Null | Content::Text(_) => {}
    }
}
