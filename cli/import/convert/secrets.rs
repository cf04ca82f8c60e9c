//! Names for the secrets that variables become. In Compose, one name can have a value in each file.

use std::collections::{BTreeMap, BTreeSet};

use shared::base::digest::Digest;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Secret {
    name: String,
    value: Option<Digest>,
}

impl Secret {
    pub fn new(name: &str, value: Option<&str>) -> Self {
        Self { name: name.into(), value: value.map(Digest::of) }
    }

    pub fn is_unset(&self) -> bool {
        self.value.is_none()
    }
}

/// Of those that cannot keep their own.
pub struct SecretNames(BTreeMap<Secret, String>);

impl SecretNames {
    /// Where a name has several values, each is named after the first service that has it.
    pub fn choose<'a>(services: impl Iterator<Item = (&'a str, Vec<Secret>)>) -> Self {
        let mut users = BTreeMap::<String, BTreeMap<Secret, &str>>::new();
        for (service, secrets) in services {
            for secret in secrets {
                users.entry(secret.name.clone()).or_default().entry(secret).or_insert(service);
            }
        }
        let mut taken: BTreeSet<_> = users.keys().cloned().collect();
        let mut names = BTreeMap::new();
        for (secret, service) in users.into_values().filter(|it| it.len() > 1).flatten() {
            let wish = format!("{}_{}", service.to_uppercase().replace('-', "_"), secret.name);
            let numbered = (2..).map(|number| format!("{wish}_{number}"));
            let free =
                [wish.clone()].into_iter().chain(numbered).find(|it| taken.insert(it.clone()));
            names.extend(free.map(|name| (secret, name)));
        }
        Self(names)
    }

    pub fn of<'a>(&'a self, secret: &'a Secret) -> &'a str {
        self.0.get(secret).unwrap_or(&secret.name)
    }
}
