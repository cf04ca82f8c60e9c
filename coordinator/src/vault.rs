//! Seals secrets for the store, with a key that is kept beside it and not in it.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use files::disk::{self, Survives};
use files::random::random_bytes;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::{hkdf, hmac};
use shared::base::digest::Digest;
use shared::base::ids::{NodeId, SecretVersion, ServiceName};
use shared::fleet_file::FleetFile;
use shared::spec::backup::Subject;
use shared::spec::secret::{EnvPiece, Opaque, SecretName};
use shared::spec::service::EnvName;
use shared::spec::template::{Hole, Template};
use shared::wire::replica::WantedSet;
use state::fleet::{Fleet, Resealer};

pub const KEY_FILE: &str = "secrets.key";
/// The first byte of a sealed value. A random nonce and the ciphertext follow.
const FORMAT: u8 = 1;

pub struct Vault {
    key: LessSafeKey,
    /// Derives the nonces of values that must seal alike each time.
    nonces: hmac::Key,
    repository_keys: hmac::Key,
}

/// A sealed value opens only under its own name and version.
fn binding(name: &SecretName, version: SecretVersion) -> Aad<String> {
    Aad::from(format!("{name}/{version}"))
}

/// A value from an `env_file` opens only for its own service. No secret's name has a space.
fn owner(service: &ServiceName) -> Aad<String> {
    Aad::from(format!("env_file {service}"))
}

/// Makes it, unless the store has secrets that it would not open.
pub(crate) fn load_key(dir: &Path, has_secrets: bool) -> anyhow::Result<Opaque> {
    let file = dir.join(KEY_FILE);
    if let Some(key) = disk::load(&file)? {
        return Ok(key);
    }
    ensure!(!has_secrets, "the store holds secrets but {} is missing; restore it", file.display());
    let key = Opaque(random_bytes::<32>().into());
    disk::save(&file, &key, Survives::PowerLoss)?;
    Ok(key)
}

impl Vault {
    pub fn open(dir: &Path, has_secrets: bool) -> anyhow::Result<Self> {
        Self::of(&load_key(dir, has_secrets)?)
    }

    pub(crate) fn of(key: &Opaque) -> anyhow::Result<Self> {
        let damaged = |_| anyhow!("{KEY_FILE} is damaged");
        let derive = |purpose: &[u8]| {
            let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, purpose).extract(&key.0);
            secret.expand(&[], hmac::HMAC_SHA256).map(hmac::Key::from).map_err(damaged)
        };
        Ok(Self {
            key: LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &key.0).map_err(damaged)?),
            nonces: derive(b"env_file nonces")?,
            repository_keys: derive(b"repository keys")?,
        })
    }

    pub fn seal(&self, name: &SecretName, version: SecretVersion, value: &Opaque) -> Opaque {
        self.lock(random_bytes(), binding(name, version), &value.0)
    }

    /// So that no plan or history holds them. An unchanged value seals alike, and so changes nothing.
    pub fn seal_env_files(&self, fleet: &Fleet, file: &mut FleetFile) {
        for spec in
            file.services.iter_mut().filter(|it| it.run.env.values().any(Template::is_hidden))
        {
            let name = &fleet.name_in(&file.project, &spec.name);
            for (variable, text) in &mut Arc::make_mut(&mut Arc::make_mut(spec).run).env {
                *text = text.map_private(|value| {
                    Hole::Sealed(self.seal_variable(name, variable, value)).into()
                });
            }
        }
    }

    fn seal_variable(&self, service: &ServiceName, variable: &EnvName, value: &str) -> Opaque {
        let tag = hmac::sign(&self.nonces, format!("{service} {variable} {value}").as_bytes());
        self.lock(std::array::from_fn(|at| tag.as_ref()[at]), owner(service), value.as_bytes())
    }

    /// Whether the file's sealed values are all under this key.
    pub(crate) fn opens_env_files(&self, fleet: &Fleet, file: &FleetFile) -> bool {
        file.services.iter().all(|spec| {
            let name = &fleet.name_in(&file.project, &spec.name);
            spec.run.env.values().flat_map(Template::holes).all(|hole| match hole {
                Hole::Sealed(sealed) => self.unlock(sealed, owner(name)).is_some(),
                _ => true,
            })
        })
    }

    fn unlock(&self, sealed: &Opaque, binding: Aad<String>) -> Option<Opaque> {
        let (nonce, text) = sealed.0.strip_prefix(&[FORMAT])?.split_first_chunk()?;
        let (nonce, mut text) = (Nonce::assume_unique_for_key(*nonce), text.to_vec());
        Some(Opaque((&*self.key.open_in_place(nonce, binding, &mut text).ok()?).into()))
    }

    fn lock(&self, nonce: [u8; NONCE_LEN], binding: Aad<String>, value: &[u8]) -> Opaque {
        let mut text = value.to_vec();
        let unique = Nonce::assume_unique_for_key(nonce);
        let sealed = self.key.seal_in_place_append_tag(unique, binding, &mut text);
        sealed.expect("a secret is far below the cipher's limit");
        Opaque([&[FORMAT], &nonce[..], &text].concat().into())
    }

    /// With no `version`, the one in force.
    pub fn reveal(
        &self,
        fleet: &Fleet,
        name: &SecretName,
        version: Option<SecretVersion>,
    ) -> anyhow::Result<Opaque> {
        let stored = fleet.secret(name).and_then(|secret| {
            let version = version.or(secret.current)?;
            Some((version, secret.sealed.get(&version)?))
        });
        let (version, sealed) = stored.with_context(|| {
            let (bare, arguments) = (name.bare(), name.arguments());
            format!("there is no secret {bare}; `tidewall secret set {arguments}` makes it")
        })?;
        self.unlock(sealed, binding(name, version))
            .with_context(|| format!("the secret {name} does not open with this {KEY_FILE}"))
    }

    /// The password of a node's own key to one repository. It need not be stored.
    pub fn repository_key(&self, subject: &Subject, node: NodeId) -> Opaque {
        let tag = hmac::sign(&self.repository_keys, format!("{subject} {node}").as_bytes());
        Opaque(Digest::of(tag).hex().into_bytes().into())
    }

    /// Names this key's passwords in a repository, and tells nothing of them.
    pub(crate) fn series(&self) -> String {
        Digest::of(hmac::sign(&self.repository_keys, b"series")).short()
    }

    /// The version in force, or else the newest, if it has this value.
    pub(crate) fn version_of(
        &self,
        fleet: &Fleet,
        name: &SecretName,
        value: &Opaque,
    ) -> Option<SecretVersion> {
        let secret = fleet.secret(name)?;
        let candidates = [secret.current, secret.sealed.keys().next_back().copied()];
        let is_same = |it: &_| self.reveal(fleet, name, Some(*it)).is_ok_and(|old| old == *value);
        candidates.into_iter().flatten().find(is_same)
    }

    /// Adds the values that the set names, and no others. A replica without its own says so.
    pub fn fill(&self, fleet: &Fleet, set: &mut WantedSet) {
        for replica in &mut set.replicas {
            for piece in replica.secret_env.values_mut().flatten() {
                if let EnvPiece::Sealed(sealed) = piece
                    && let Some(value) = self.unlock(sealed, owner(&replica.service))
                {
                    *piece = EnvPiece::Text(String::from_utf8_lossy(&value.0).into());
                }
            }
        }
        let of_replicas = set.replicas.iter_mut().flat_map(|replica| &mut replica.secrets);
        for (name, delivery) in
            of_replicas.chain(set.pulls.iter_mut().flat_map(|it| &mut it.secrets))
        {
            let value = self.reveal(fleet, name, Some(delivery.version));
            delivery.value = value.inspect_err(|error| tracing::error!("{error:#}")).ok();
        }
    }
}

/// From any of the keys `from`, to the key `to`.
pub(crate) struct Rekeying {
    pub from: Vec<Arc<Vault>>,
    pub to: Arc<Vault>,
}

impl Resealer for Rekeying {
    fn secret(&self, name: &SecretName, version: SecretVersion, sealed: &Opaque) -> Option<Opaque> {
        let value = self.from.iter().find_map(|old| old.unlock(sealed, binding(name, version)))?;
        Some(self.to.seal(name, version, &value))
    }

    fn variable(&self, service: &ServiceName, name: &EnvName, sealed: &Opaque) -> Option<Opaque> {
        let value = self.from.iter().find_map(|old| old.unlock(sealed, owner(service)))?;
        Some(self.to.seal_variable(service, name, str::from_utf8(&value.0).ok()?))
    }
}
