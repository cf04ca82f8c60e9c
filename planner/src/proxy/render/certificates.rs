//! The files for the `[proxy]` table: certificates, their list, and its maps.

use std::collections::BTreeSet;

use shared::base::digest::Digest;
use shared::base::proxy_text::{ACME_MAP, TRUSTED_MAP};
use shared::base::text::joined;
use shared::haproxy::render::{File, Files};
use shared::spec::edge::{Certificate, Keyring, ProxySpec};

use super::automatic::Automatic;
use super::file_name;

pub const CRT_LIST: &str = "https.crtlist";

/// `outgoing` certificates are served for the names that the table's own do not have, and
/// `automatic` ones for the rest.
pub fn files(
    spec: &ProxySpec,
    outgoing: &[Certificate],
    keyring: &Keyring,
    automatic: &Automatic,
) -> Files {
    let networks: BTreeSet<_> =
        spec.trusted_proxies.iter().map(|network| format!("{network} yes\n")).collect();
    let mut files = Files::from([(file_name(TRUSTED_MAP), File::new(joined(networks, "")))]);
    files.extend(spec.maps.iter().map(|map| (map.file.clone(), File::new(map.text.as_str()))));
    if spec.https.is_none() {
        return files;
    }
    // Each name goes to one certificate of each kind, so the order of the list cannot matter. A
    // file is named after its names: a renewal changes one file, and no entry is ever edited.
    let (mut served, mut list) = (BTreeSet::new(), BTreeSet::new());
    let from_files = spec.certificates.iter().chain(outgoing);
    let from_files = from_files.map(|it| (it, keyring.get(&it.pem.digest)));
    let issued = automatic.certificates.iter().map(|(it, pem)| (it, Some(pem)));
    for (certificate, pem) in from_files.chain(issued) {
        let names: Vec<_> = certificate
            .names
            .iter()
            .filter(|name| served.insert((*name, certificate.key)))
            .collect();
        let Some(first) = names.first() else { continue };
        let stem: String = first.as_str().replace('*', "_").chars().take(100).collect();
        let name = file_name(format!(
            "{stem}-{}.pem",
            Digest::of_json(&(&names, certificate.key)).short()
        ));
        list.insert(format!("{} {}\n", name.path(), joined(names, " ")));
        let file = match pem {
            Some(pem) => File::new(pem.0.clone()),
            // A plan is made before its certificates are uploaded.
            None => File::stand_in(certificate.pem),
        };
        files.insert(name, file);
    }
    files.insert(file_name(ACME_MAP), File::new(automatic.challenges.clone()));
    files.insert(file_name(CRT_LIST), File::new(joined(list, "")));
    files
}
