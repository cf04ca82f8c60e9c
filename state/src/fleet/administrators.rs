//! The names under which administrators' certificates have been issued, and revoked.

use shared::base::units::{Now, Timestamp};
use shared::wire::credentials::{
    Administrator, FIRST_ADMINISTRATOR, LONGEST_CERTIFICATE_LIFE, Revocations,
};
use shared::wire::{Problem, ProblemCode};

use super::Fleet;
use crate::records::{Key, Record};

const MAX_ADMINISTRATORS: usize = 1000;

fn blank(name: &str) -> Administrator {
    Administrator { name: name.into(), expires_at: None, revoked_at: None }
}

impl Fleet {
    /// The first is always among them.
    pub fn administrators(&self) -> Vec<Administrator> {
        let mut all = self.administrators.clone();
        all.entry(FIRST_ADMINISTRATOR.into()).or_insert_with(|| blank(FIRST_ADMINISTRATOR));
        all.into_values().collect()
    }

    pub fn revocations(&self) -> Revocations {
        let revoked = |it: &Administrator| Some((it.name.clone(), it.revoked_at?));
        Revocations(self.administrators.values().filter_map(revoked).collect())
    }

    fn administrator(&self, name: &str) -> Administrator {
        self.administrators.get(name).cloned().unwrap_or_else(|| blank(name))
    }

    /// Before the certificate is handed out, so that every one can be listed and revoked.
    pub fn note_certificate(
        &mut self,
        name: &str,
        expires_at: Timestamp,
        now: Now,
    ) -> Result<(), Problem> {
        let is_over = |it: &&Administrator| {
            !it.has_access(now.wall)
                && it.revoked_at.is_none_or(|at| at + LONGEST_CERTIFICATE_LIFE < now.wall)
        };
        let over: Vec<_> = self.administrators.values().filter(is_over).cloned().collect();
        if self.administrators.len() - over.len() >= MAX_ADMINISTRATORS
            && !self.administrators.contains_key(name)
        {
            let detail = format_args!(
                "{MAX_ADMINISTRATORS} names have valid or revoked certificates already; use one of those"
            );
            return Err(Problem::new(ProblemCode::Conflict, detail));
        }
        for old in over {
            self.delete(Key::Administrator(old.name));
        }
        self.note_certified(name);
        let known = self.administrator(name);
        let expires_at = known.expires_at.max(Some(expires_at));
        self.put(Record::Administrator(Administrator { expires_at, ..known }));
        Ok(())
    }

    pub fn revoke_certificates(&mut self, name: &str, who: &str, now: Now) -> Result<(), Problem> {
        let known = self.administrators();
        if known.iter().all(|it| it.name != name) {
            return Err(Self::not_found("administrator", name, known.iter().map(|it| &*it.name)));
        }
        self.revoke_until(name, now.wall);
        self.audit(now, who, format!("revoked the certificates of administrator {name}"), None);
        self.revoke_tokens_made_by(format!("administrator {name}"), who, now);
        Ok(())
    }

    pub fn revoke_until(&mut self, name: &str, at: Timestamp) {
        let revoked_at = self.administrator(name).revoked_at.max(Some(at));
        self.put(Record::Administrator(Administrator { revoked_at, ..blank(name) }));
        self.dirty.wanted_sets.extend(self.nodes.keys());
    }
}
