//! The shell around the engine: rounds and their commits, crashes, pauses and elections.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use engine::{Effects, Engine, News};
use rand::Rng;
use shared::api::recovery::HoldCause;
use shared::base::ids::{BackupNumber, NodeId};
use shared::base::units::{Moment, Now, Timestamp};
use shared::spec::backup::Subject;
use state::fleet::Write;
use state::records::{Record, TransferId};

use crate::machines::{CloudEvent, GROUP};
use crate::world::{Happening, World};

/// One run of the coordinator.
#[derive(Default)]
pub struct Term {
    pub run: u64,
    pub presence: Presence,
    /// It goes on from the stored clock, so it is this far behind the true time.
    lag: Duration,
    /// It is paused for this long when it next has an order to send.
    pub pause_due: Option<Duration>,
    /// With the tries that each has had.
    pub copies: BTreeMap<TransferId, u32>,
    pub backups: BTreeSet<(Subject, BackupNumber)>,
}

#[derive(Default)]
pub enum Presence {
    #[default]
    Running,
    /// With what it will find when it wakes.
    Paused(Vec<Happening>),
    Down,
}

/// A leader that was replaced while it was paused. It is never told, but for its commits failing.
pub struct Deposed {
    engine: Engine,
    pub term: Term,
    ends_at: Option<Moment>,
}

/// What the caller of a command learns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Stored,
    Refused,
    None,
}

pub fn engine(records: Vec<Record>, seed: u64) -> Engine {
    Engine::new(records, seed).with_provider(GROUP.parse().unwrap(), "made-up")
}

/// A round whose commit takes no time, and cannot end the coordinator's lead.
pub fn plain_round(
    engine: &mut Engine,
    now: Now,
    commit: impl FnOnce(&[Write]) -> Result<(), String>,
) -> Effects {
    let round = Engine::round(engine, |_| now, |_, writes| Continue::<(), _>(commit(writes)));
    round.continue_value().unwrap()
}

/// How the leader dies in a round.
enum Death {
    Crash,
    /// By the test, which starts the next one at once.
    Killed,
}

impl AsMut<Engine> for World {
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl World {
    pub fn clock(&self) -> Now {
        self.clock_of(&self.term)
    }

    fn clock_of(&self, term: &Term) -> Now {
        let wall = Timestamp::default() + (self.now.moment.0 + self.weather.wall_lead).into();
        Now { moment: Moment(self.now.moment.0 - term.lag), wall }
    }

    pub fn has_leader(&self) -> bool {
        matches!(self.term.presence, Presence::Running)
    }

    pub fn leader_wakes_at(&self) -> Option<Moment> {
        Some(self.engine.wake_at().filter(|_| self.has_leader())? + self.term.lag)
    }

    fn term_of(&mut self, run: u64) -> Option<&mut Term> {
        let now = self.now.moment;
        self.deposed.take_if(|deposed| deposed.ends_at.is_some_and(|end| end <= now));
        let deposed = self.deposed.as_mut().map(|deposed| &mut deposed.term);
        deposed.into_iter().chain([&mut self.term]).find(|term| term.run == run)
    }

    pub fn is_awake(&mut self, run: u64) -> bool {
        self.term_of(run).is_some_and(|term| matches!(term.presence, Presence::Running))
    }

    pub fn keep_for(&mut self, run: u64, happening: Happening) {
        if let Some(Term { presence: Presence::Paused(mail), .. }) = self.term_of(run) {
            mail.push(happening);
        }
    }

    pub fn tell(&mut self, run: u64, node: NodeId, news: News) {
        if run == self.term.run {
            self.engine.handle(node, news, self.clock());
            self.round(true);
        } else if let Some(mut deposed) = self.deposed.take() {
            let (now, engine) = (self.clock_of(&deposed.term), &mut deposed.engine);
            engine.handle(node, news, now);
            let refuse =
                |writes: &[Write]| if writes.is_empty() { Ok(()) } else { Err("fenced".into()) };
            // Its lease has ended, which stops all but what its Links send.
            for (node, order) in plain_round(engine, now, refuse).orders {
                self.send(run, node, order);
            }
            self.deposed = Some(deposed);
        }
    }

    fn commit(&mut self, writes: &[Write]) {
        self.check_commit(writes);
        self.store.commit(writes);
    }

    fn try_commit(
        &mut self,
        writes: &[Write],
        may_fail: bool,
    ) -> ControlFlow<Death, Result<(), String>> {
        self.note_lost_nodes();
        if writes.is_empty() {
            return Continue(Ok(()));
        }
        let weather = if may_fail { self.weather } else { Default::default() };
        if self.unlucky(weather.crashes, "crash before a commit") {
            return Break(Death::Crash);
        } else if self.unlucky(weather.doubts, "commit of unknown outcome") {
            // It can only step down. Whoever reads the store next finds out.
            if self.rng.random() {
                self.commit(writes);
            }
            return Break(Death::Crash);
        } else if (may_fail && self.now.moment < self.store_full_until)
            || self.unlucky(weather.refusals, "commit refused")
        {
            return Continue(Err("disk full".to_owned()));
        }
        self.commit(writes);
        self.commit_count += 1;
        if self.kill_after.remove(&self.commit_count) {
            Break(Death::Killed)
        } else if self.unlucky(weather.crashes, "crash after a commit") {
            Break(Death::Crash)
        } else {
            Continue(Ok(()))
        }
    }

    pub fn round(&mut self, may_fail: bool) -> Answer {
        self.engine.observe_coordinator_hosts(self.installers.coordinator_hosts());
        match Engine::round(self, Self::clock, |world, writes| world.try_commit(writes, may_fail)) {
            Continue(effects) => {
                let answer = self.carry_out(effects);
                self.tend_keys(may_fail);
                answer
            }
            Break(Death::Crash) => self.crash(),
            Break(Death::Killed) => {
                self.restart_coordinator();
                Answer::None
            }
        }
    }

    fn carry_out(&mut self, effects: Effects) -> Answer {
        let Effects {
            commit,
            orders,
            transfers,
            backups,
            installers,
            provider_requests,
            acme_requests,
        } = effects;
        assert!(acme_requests.is_empty(), "no service has an automatic certificate");
        for (_, request) in provider_requests {
            self.soon(50, CloudEvent::ProviderRequest(self.term.run, request));
        }
        self.begin_copies(transfers);
        self.begin_backups(backups);
        self.call_installers(installers);
        if let Some(time) = self.term.pause_due.take_if(|_| !orders.is_empty()) {
            self.pause(time);
        }
        for (node, order) in orders {
            self.happen(Happening::Send(self.term.run, node, order));
        }
        if commit.is_ok() { Answer::Stored } else { Answer::Refused }
    }

    pub fn crash(&mut self) -> Answer {
        self.term.presence = Presence::Down;
        let most_ms = if self.rng.random_bool(0.1) { 40_000 } else { 3000 };
        self.after(most_ms, Happening::Election(self.term.run));
        Answer::None
    }

    /// With standbys, a pause that outlasts the lease ends in an election.
    pub fn pause(&mut self, time: Duration) {
        const LEASE: Duration = Duration::from_secs(3);
        self.count("pause");
        self.term.presence = Presence::Paused(Vec::new());
        self.at(time, Happening::Wake(self.term.run));
        if self.weather.has_standbys && time > LEASE {
            self.at(LEASE, Happening::Election(self.term.run));
        }
    }

    pub fn wake(&mut self, run: u64) {
        let Some(term) = self.term_of(run) else { return };
        let Presence::Paused(mail) = std::mem::take(&mut term.presence) else {
            unreachable!("nothing happens to a coordinator while it is paused")
        };
        let end = self.now.moment + self.up_to(5000);
        if let Some(deposed) = self.deposed.as_mut().filter(|deposed| deposed.term.run == run) {
            deposed.ends_at = Some(end);
            self.count("deposed leader wakes");
        }
        for happening in mail {
            self.happen(happening);
        }
    }

    pub fn hold_election(&mut self) {
        if self.now.moment < self.store_full_until && !self.has_leader() {
            self.at(Duration::from_secs(1), Happening::Election(self.term.run));
        } else if !self.has_leader() {
            self.start_coordinator(None);
        }
    }

    pub fn restart_coordinator(&mut self) {
        self.start_coordinator(None);
    }

    /// As the daemon does, it commits its epoch before anything else.
    pub fn start_coordinator(&mut self, hold: Option<HoldCause>) {
        self.count("election");
        let mut fresh = engine(self.store.load(), self.rng.random());
        let lag = if self.weather.resumes_clock {
            self.now.moment - fresh.fleet().counters().clock
        } else {
            Duration::ZERO
        };
        let term = Term { run: self.term.run + 1, lag, ..Term::default() };
        let now = self.clock_of(&term);
        if let Some(cause) = hold {
            fresh = fresh.holding(cause, now);
        }
        let writes = fresh.fleet().uncommitted();
        let engine = std::mem::replace(&mut self.engine, fresh.with_epoch_committed());
        let term = std::mem::replace(&mut self.term, term);
        if matches!(term.presence, Presence::Paused(_)) {
            self.deposed = Some(Deposed { engine, term, ends_at: None });
        }
        self.commit(&writes);
        self.check_acknowledged();
        self.round(false);
    }
}
