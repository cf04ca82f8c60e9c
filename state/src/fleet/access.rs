//! Access tokens, and the audit log.

use std::collections::BTreeMap;

use shared::api::access::{AuditEntry, MAX_TOKEN_SERVICES, Role};
use shared::base::ids::ServiceName;
use shared::base::ids::{OperationId, TokenName};
use shared::base::units::Now;
use shared::wire::{Problem, ProblemCode};

use super::Fleet;
use crate::records::{AccessToken, Counters, JoinToken, Key, Record};

const MAX_ACCESS_TOKENS: usize = 1000;
const KEPT_AUDIT_ENTRIES: usize = 20_000;

impl Fleet {
    /// Also those that have expired, until another is made.
    pub fn access_tokens(&self) -> impl Iterator<Item = &AccessToken> {
        self.access_tokens.values()
    }

    /// For a service that is about to be deleted, and whose stored name may then go to another project.
    pub(super) fn spell_out_in_tokens(&mut self, name: &ServiceName) {
        let full = self.full_name(name);
        for mut token in self.access_tokens().cloned().collect::<Vec<_>>() {
            if let Role::Deploy { services } = &mut token.access.role
                && full != *name
                && services.remove(name)
            {
                services.insert(full.clone());
                self.put(Record::AccessToken(token));
            }
        }
    }

    pub fn add_access_token(&mut self, mut token: AccessToken, now: Now) -> Result<(), Problem> {
        if let Role::Deploy { services } = &mut token.access.role {
            // A bare name in a token is a stored one, so a later namesake never becomes its own.
            let pinned = |typed: &ServiceName| match typed.project() {
                Some(_) => Ok(typed.clone()),
                None => self.find_service(typed),
            };
            *services = services.iter().map(pinned).collect::<Result<_, _>>()?;
        }
        let access = &token.access;
        let is_valid = |token: &&AccessToken| token.access.expires_at > now.wall;
        if matches!(&access.role, Role::Deploy { services } if !(1..=MAX_TOKEN_SERVICES).contains(&services.len()))
        {
            return Err(Problem::new(
                ProblemCode::BadRequest,
                format_args!("a deploy token names 1 to {MAX_TOKEN_SERVICES} services"),
            ));
        } else if self.access_tokens.get(&access.name).filter(is_valid).is_some() {
            return Err(Problem::new(
                ProblemCode::Conflict,
                format_args!(
                    "a token is named {0} already; `tidewall token revoke {0}` frees the name",
                    access.name
                ),
            ));
        } else if self.access_tokens().filter(is_valid).count() >= MAX_ACCESS_TOKENS {
            return Err(Problem::new(
                ProblemCode::Conflict,
                format_args!("{MAX_ACCESS_TOKENS} access tokens are valid already"),
            ));
        }
        let expired = self
            .access_tokens()
            .filter(|token| !is_valid(token))
            .map(|token| token.access.name.clone());
        for name in expired.collect::<Vec<_>>() {
            self.forget_expired_token(name);
        }
        self.audit(
            now,
            &access.created_by,
            format!(
                "made the token {} ({}), until {}",
                access.name, access.role, access.expires_at
            ),
            None,
        );
        self.put(Record::AccessToken(token));
        Ok(())
    }

    /// What it has made counts as its maker's, so that revoking that still reaches them.
    fn forget_expired_token(&mut self, name: TokenName) {
        let Some(maker) = self.access_tokens.get(&name).map(|it| it.access.created_by.clone())
        else {
            return;
        };
        let own = format!("token {name}");
        for mut token in self
            .access_tokens()
            .filter(|it| it.access.created_by == own)
            .cloned()
            .collect::<Vec<_>>()
        {
            token.access.created_by.clone_from(&maker);
            self.put(Record::AccessToken(token));
        }
        for token in
            self.tokens.values().filter(|it| it.created_by == own).cloned().collect::<Vec<_>>()
        {
            self.put(Record::JoinToken(JoinToken { created_by: maker.clone(), ..token }));
        }
        self.delete(Key::AccessToken(name));
    }

    pub fn revoke_access_token(
        &mut self,
        name: &TokenName,
        who: &str,
        now: Now,
    ) -> Result<(), Problem> {
        let join_token =
            self.tokens.values().find(|it| it.name() == name.as_str()).map(|it| it.secret);
        if join_token.is_none() && !self.access_tokens.contains_key(name) {
            return Err(Self::not_found(
                "token",
                name.as_str(),
                self.access_tokens.keys().map(TokenName::as_str),
            ));
        }
        self.delete(join_token.map_or_else(|| Key::AccessToken(name.clone()), Key::JoinToken));
        self.audit(now, who, format!("revoked the token {name}"), None);
        self.revoke_tokens_made_by(format!("token {name}"), who, now);
        Ok(())
    }

    /// Also those that they have made in turn. Whoever had the credential may have any of them.
    pub(super) fn revoke_tokens_made_by(&mut self, maker: String, who: &str, now: Now) {
        let mut makers = vec![maker];
        while let Some(maker) = makers.pop() {
            let access =
                self.access_tokens().map(|it| &it.access).filter(|it| it.created_by == maker);
            let access = access.map(|it| (Key::AccessToken(it.name.clone()), it.name.to_string()));
            let join = self
                .tokens
                .values()
                .filter(|it| it.created_by == maker)
                .map(|it| (Key::JoinToken(it.secret), it.name()));
            for (key, name) in access.chain(join).collect::<Vec<_>>() {
                self.delete(key);
                self.audit(
                    now,
                    who,
                    format!("revoked the token {name}, which {maker} had made"),
                    None,
                );
                makers.push(format!("token {name}"));
            }
        }
    }

    pub fn forget_tokens(&mut self) {
        let access = self.access_tokens.keys().cloned().map(Key::AccessToken);
        let all: Vec<_> = access.chain(self.tokens.keys().copied().map(Key::JoinToken)).collect();
        for key in all {
            self.delete(key);
        }
    }

    /// Apart from the events, so that no amount of those can push it out.
    pub fn audit(&mut self, now: Now, who: &str, action: String, operation: Option<OperationId>) {
        let id = self.counters.audit.next();
        let plan_id =
            operation.and_then(|id| self.operation(id)).map(|operation| operation.plan_id);
        self.put(Record::Counters(Counters { audit: id, ..self.counters }));
        self.put(Record::Audit(AuditEntry {
            id,
            at: now.wall,
            who: who.into(),
            action,
            operation,
            plan_id,
        }));
        if self.audit.len() > KEPT_AUDIT_ENTRIES {
            // It comes off whoever has the most, so that no one can push another's entries out.
            let mut by_actor = BTreeMap::new();
            for entry in self.audit.values() {
                by_actor.entry(&entry.who).or_insert((0, entry.id)).0 += 1;
            }
            if let Some((_, oldest)) = by_actor.into_values().max() {
                self.delete(Key::Audit(oldest));
            }
        }
    }

    pub fn audit_log(&self) -> impl DoubleEndedIterator<Item = &AuditEntry> {
        self.audit.values()
    }
}
