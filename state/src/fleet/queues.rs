//! Whose requests wait, and who must wait when a service does.

use std::collections::{BTreeMap, BTreeSet};

use shared::base::ids::ServiceName;
use shared::haproxy::queue::{QueueOrder, Scope, Shut, Until, Watch, WatchKind};

use super::Fleet;
use crate::records::{Key, QueueStep, Queued, Queueing, Record};

impl Fleet {
    pub fn queueing(&self, service: &ServiceName) -> Option<&Queueing> {
        self.queueings.get(service)
    }

    pub fn set_queueing(&mut self, queueing: Queueing) {
        self.put(Record::Queueing(queueing));
    }

    pub fn forget_queueing(&mut self, service: ServiceName) {
        self.delete(Key::Queueing(service));
    }

    pub fn planned_queueings(&self) -> impl Iterator<Item = &Queueing> {
        self.index.planned_queueings.iter().filter_map(|name| self.queueing(name))
    }

    /// The planned one that the service is queued in. It is never in two.
    pub fn planned_queueing_of(&self, member: &ServiceName) -> Option<&Queueing> {
        self.queueing(self.index.queued_for.get(member)?.first()?)
    }

    /// What proxies are to do with the service's requests.
    pub fn queue_order(&self, name: &ServiceName) -> QueueOrder {
        let order_from = |queueing: Option<&Queueing>| {
            queueing.map(|it| self.order_in(it, name)).unwrap_or_default()
        };
        let planned = order_from(self.planned_queueing_of(name));
        let own = order_from(self.queueing(name).filter(|it| it.slot.is_none()));
        QueueOrder { shut: planned.shut.or(own.shut), ..planned }
    }

    fn order_in(&self, queueing: &Queueing, name: &ServiceName) -> QueueOrder {
        let Some(spec) = self.service(name).map(|it| &it.spec) else {
            return QueueOrder::default();
        };
        let (id, layers) = (queueing.id, &queueing.layers);
        let scope_in = |layers: &[Vec<Queued>]| {
            layers.iter().flatten().filter(|it| it.service == *name).map(|it| it.scope).max()
        };
        let (scope, kind) = match queueing.step {
            QueueStep::Watching => (None, Some(WatchKind::Earlier)),
            QueueStep::Shutting { layer } => {
                let scope = layers.get(..=layer).and_then(scope_in);
                (scope, Some(if scope.is_some() { WatchKind::Later } else { WatchKind::Earlier }))
            }
            QueueStep::Down => {
                let closes = queueing.slot.is_some() && queueing.stops(name);
                (scope_in(layers), closes.then_some(WatchKind::Close))
            }
            QueueStep::Releasing => {
                let closes = spec.restart_with.iter().any(|it| queueing.stops(it));
                (scope_in(layers), closes.then_some(WatchKind::Close))
            }
            QueueStep::Returning => (scope_in(layers), None),
            QueueStep::RunOut => (None, None),
        };
        let until = if queueing.step == QueueStep::Returning { Until::Server } else { Until::Told };
        QueueOrder {
            shut: scope.zip(spec.queue).map(|(scope, limit)| Shut { id, limit, scope, until }),
            watch: kind.map(|kind| Watch { id, kind }),
        }
    }

    /// The services that have it in `restart_with`.
    pub fn restarted_with(&self, name: &ServiceName) -> impl Iterator<Item = &ServiceName> {
        self.index.restarted_with.get(name).into_iter().flatten()
    }

    /// The services that have a replica which calls it.
    pub fn users_of(&self, name: &ServiceName) -> BTreeSet<&ServiceName> {
        let runs = self.callers_of(name).flat_map(|node| self.runs_on(node));
        runs.filter(|(_, run)| run.uses.contains(name)).map(|(user, _)| user).collect()
    }

    /// Who is queued when those services stop, outermost first: a request in flight must still be able to
    /// call inwards. Services that call each other share a layer, in which only public requests wait.
    pub fn queue_layers(&self, stopping: &[&ServiceName]) -> Vec<Vec<Queued>> {
        let is_queued = |name: &ServiceName| {
            self.service(name).is_some_and(|it| it.spec.queue.is_some() && self.is_proxied(it))
        };
        if !stopping.iter().any(|it| is_queued(it)) {
            return Vec::new();
        }
        let (mut users, mut open) = (BTreeMap::new(), stopping.to_vec());
        while let Some(next) = open.pop() {
            if !users.contains_key(next) {
                open.extend(users.entry(next).or_insert(self.users_of(next)).iter());
            }
        }
        let mut layers = layers_of(&users);
        let whole = stopping.iter().map(|it| Queued { service: (*it).clone(), scope: Scope::All });
        let in_circles = whole.filter(|it| !layers.iter().flatten().any(|known| known == it));
        layers.push(in_circles.collect());
        for layer in &mut layers {
            layer.retain(|it| is_queued(&it.service));
        }
        layers.retain(|layer| !layer.is_empty());
        layers
    }
}

type Users<'a> = BTreeMap<&'a ServiceName, BTreeSet<&'a ServiceName>>;

fn layers_of<'a>(users: &Users<'a>) -> Vec<Vec<Queued>> {
    let upstream_of = |name: &'a ServiceName| {
        let (mut found, mut open) = (BTreeSet::new(), vec![name]);
        while let Some(next) = open.pop() {
            open.extend(users[next].iter().filter(|user| found.insert(**user)));
        }
        (name, found)
    };
    let mut left: Users = users.keys().copied().map(upstream_of).collect();
    let mut layers = Vec::new();
    while !left.is_empty() {
        let is_outermost = |(name, upstream): &(&&ServiceName, &BTreeSet<&ServiceName>)| {
            upstream.iter().all(|user| left.get(user).is_none_or(|theirs| theirs.contains(*name)))
        };
        let queued = |(name, upstream): (&&ServiceName, &BTreeSet<&ServiceName>)| Queued {
            service: (*name).clone(),
            scope: if upstream.contains(name) { Scope::Public } else { Scope::All },
        };
        let layer: Vec<_> = left.iter().filter(is_outermost).map(queued).collect();
        for it in &layer {
            left.remove(&it.service);
        }
        layers.push(layer);
    }
    layers
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each pair is a caller and what it calls. A star marks a service whose calls go through.
    fn layers(calls: &[(&str, &str)]) -> Vec<String> {
        let name = |text: &str| text.parse::<ServiceName>().unwrap();
        let calls: Vec<_> = calls.iter().map(|(from, to)| (name(from), name(to))).collect();
        let mut users = Users::new();
        for (from, to) in &calls {
            users.entry(from).or_default();
            users.entry(to).or_default().insert(from);
        }
        let shown = |it: &Queued| {
            format!("{}{}", it.service, if it.scope == Scope::Public { "*" } else { "" })
        };
        let shown = |layer: &Vec<Queued>| layer.iter().map(shown).collect::<Vec<_>>().join(" ");
        layers_of(&users).iter().map(shown).collect()
    }

    #[test]
    fn a_service_is_queued_after_everything_that_can_call_it() {
        let calls = [("web", "api"), ("web", "db"), ("api", "db"), ("admin", "db")];
        assert_eq!(layers(&calls), ["admin web", "api", "db"]);
    }

    #[test]
    fn calls_within_a_circle_are_never_queued() {
        let calls = [("web", "a"), ("a", "b"), ("b", "a"), ("b", "db")];
        assert_eq!(layers(&calls), ["web", "a* b*", "db"]);
    }
}
