//! Seals secrets for the store, with a key that is kept beside it and not in it.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use planner::fleet::Fleet;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SystemRandom, generate};
use shared::ids::SecretVersion;
use shared::secret::{Opaque, SecretName};
use shared::wire::replica::WantedSet;
use transport::disk::{self, Survives};

pub const KEY_FILE: &str = "secrets.key";
/// The first byte of a sealed value. A random nonce and the ciphertext follow.
const FORMAT: u8 = 1;

pub struct Vault(LessSafeKey);

fn random<const N: usize>() -> [u8; N] {
    generate(&SystemRandom::new()).expect("the kernel gives random bytes").expose()
}

/// A sealed value opens only under its own name and version.
fn binding(name: &SecretName, version: SecretVersion) -> Aad<String> {
    Aad::from(format!("{name}/{version}"))
}

impl Vault {
    pub fn open(dir: &Path, has_secrets: bool) -> anyhow::Result<Self> {
        let file = dir.join(KEY_FILE);
        let key: Opaque = match disk::load(&file)? {
            Some(key) => key,
            None => {
                ensure!(
                    !has_secrets,
                    "the store holds secrets but {} is missing; restore it",
                    file.display()
                );
                let key = Opaque(random::<32>().into());
                disk::save(&file, &key, Survives::PowerLoss)?;
                key
            }
        };
        let key = UnboundKey::new(&CHACHA20_POLY1305, &key.0);
        Ok(Self(LessSafeKey::new(key.map_err(|_| anyhow!("{} is damaged", file.display()))?)))
    }

    pub fn seal(&self, name: &SecretName, version: SecretVersion, value: &Opaque) -> Opaque {
        let (nonce, mut text) = (random::<NONCE_LEN>(), value.0.to_vec());
        let unique = Nonce::assume_unique_for_key(nonce);
        let sealed = self.0.seal_in_place_append_tag(unique, binding(name, version), &mut text);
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
            format!("there is no secret {name}; `tidewall secret set {name}` makes it")
        })?;
        let open = || {
            let (nonce, text) = sealed.0.strip_prefix(&[FORMAT])?.split_first_chunk()?;
            let (nonce, mut text) = (Nonce::assume_unique_for_key(*nonce), text.to_vec());
            let value = self.0.open_in_place(nonce, binding(name, version), &mut text).ok()?;
            Some(Opaque((&*value).into()))
        };
        open().with_context(|| format!("the secret {name} does not open with this {KEY_FILE}"))
    }

    /// Adds the values that the set names, and no others. A replica without its own says so.
    pub fn fill(&self, fleet: &Fleet, set: &mut WantedSet) {
        let of_replicas = set.replicas.iter_mut().flat_map(|replica| &mut replica.secrets);
        for (name, delivery) in
            of_replicas.chain(set.pulls.iter_mut().flat_map(|it| &mut it.secrets))
        {
            let value = self.reveal(fleet, name, Some(delivery.version));
            delivery.value = value.inspect_err(|error| tracing::error!("{error:#}")).ok();
        }
    }
}
