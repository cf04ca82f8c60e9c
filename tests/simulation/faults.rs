//! What goes wrong. Each seed has only some kinds of fault, so that one kind cannot hide another.

use std::time::Duration;

use rand::Rng;
use rand::seq::{IndexedRandom, IteratorRandom};

use crate::illness::Illness;
use crate::world::{Happening, World};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, Default)]
pub struct Weather {
    /// These are chances for each message,
    pub losses: f64,
    pub delays: f64,
    pub repeats: f64,
    /// for each commit,
    pub crashes: f64,
    pub doubts: f64,
    pub refusals: f64,
    /// and for each drain, that a request outlasts it.
    pub long_requests: f64,
    /// That a client is idle on the outgoing worker at a reload.
    pub idle_clients: f64,
    pub has_standbys: bool,
    /// Whether a new coordinator goes on from the stored clock, as the daemon does, or has the true time.
    pub resumes_clock: bool,
    /// How far the coordinators' wall clock is ahead of the true time.
    pub wall_lead: Duration,
}

#[derive(Debug, Clone, Copy)]
pub enum Mishap {
    Partition,
    Crash,
    Pause,
    AgentCrash,
    ReplicaCrash,
    Busy,
    Outage,
    Stuck,
    FullStore,
    FullNode,
    ClockJump,
}

impl World {
    pub fn stir(&mut self, time: Duration) {
        use Mishap::*;
        self.stir_with(
            time,
            &[
                Partition,
                Crash,
                Pause,
                AgentCrash,
                ReplicaCrash,
                Busy,
                Outage,
                Stuck,
                FullStore,
                FullNode,
                ClockJump,
            ],
        );
    }

    pub fn stir_with(&mut self, time: Duration, mishaps: &[Mishap]) {
        let rng = &mut self.rng;
        let mut chance = |most: f64| *[0.0, most / 5.0, most].choose(rng).unwrap();
        self.weather = Weather {
            losses: chance(0.1),
            delays: chance(0.1),
            repeats: chance(0.1),
            crashes: chance(0.02),
            doubts: chance(0.02),
            refusals: chance(0.05),
            long_requests: chance(0.6),
            idle_clients: 0.2 + chance(0.7),
            has_standbys: rng.random_bool(0.7),
            resumes_clock: true,
            wall_lead: self.weather.wall_lead,
        };
        self.trace(format_args!("{:?}", self.weather));
        self.faults_end = self.now.moment + time;
        for mishap in mishaps {
            for _ in 0..*[0, 0, 1, 2, 4].choose(&mut self.rng).unwrap() {
                self.after(time.as_millis() as u64, Happening::Mishap(*mishap));
            }
        }
    }

    /// The operator asks for nothing more, and no further fault begins.
    pub fn calm_down(&mut self) {
        (self.faults_end, self.term.pause_due) = (self.now.moment, None);
        self.agenda.retain(|_, it| {
            !matches!(it, Happening::Operator | Happening::Retry(_) | Happening::Mishap(_))
        });
    }

    pub fn unlucky(&mut self, chance: f64, what: &'static str) -> bool {
        let happens = self.now.moment < self.faults_end && self.rng.random_bool(chance);
        if happens {
            self.count(what);
        }
        happens
    }

    pub fn suffer(&mut self, mishap: Mishap) {
        let within_reach = self.hosts.iter().filter(|(_, host)| host.answers());
        let Some(node) = within_reach.map(|(id, _)| *id).choose(&mut self.rng) else { return };
        let most_ms = *[2000, 20_000, 80_000].choose(&mut self.rng).unwrap();
        let time = self.up_to(most_ms);
        self.trace(format_args!("{mishap:?} ({}, {time:?})", self.hosts[&node].name));
        match mishap {
            Mishap::Partition => {
                self.count("partition");
                self.set_cut_off(node, true);
                self.at(time, Happening::Mend(node));
            }
            Mishap::Crash | Mishap::Pause if !self.has_leader() => {}
            Mishap::Crash => drop(self.crash()),
            Mishap::Pause if self.rng.random_bool(0.3) => self.pause(time),
            Mishap::Pause => self.term.pause_due = Some(time),
            Mishap::AgentCrash => self.crash_agent(node, time),
            Mishap::ReplicaCrash => self.crash_a_replica(node),
            Mishap::Busy => self.make_some_replica_ill(Illness::Busy(time)),
            Mishap::Outage => self.make_some_replica_ill(Illness::Outage(time)),
            Mishap::Stuck => self.make_some_replica_ill(Illness::Stuck),
            Mishap::FullStore => {
                self.count("coordinator's disk full");
                self.store_full_until = self.now.moment + time;
            }
            Mishap::FullNode => {
                self.count("node's disk full");
                self.host(node).full_until = self.now.moment + time;
            }
            Mishap::ClockJump => {
                self.count("clock jump");
                let (lead, jump) = (
                    self.weather.wall_lead,
                    *[time, time, HOUR, 9 * HOUR].choose(&mut self.rng).unwrap(),
                );
                self.weather.wall_lead = match lead.checked_sub(jump) {
                    Some(back) if self.rng.random_bool(0.7) => back,
                    _ => (lead + jump).min(20 * HOUR),
                };
            }
        }
    }
}
