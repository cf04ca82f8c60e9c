//! Single values.

use std::fmt::{Debug, Display};
use std::io::Read;
use std::str::FromStr;

use files::envelope;
use kit::mutation::{feed, feed_text};
use shared::base::digest::Digest;
use shared::base::ids;
use shared::base::proxy_text;
use shared::base::schedule::{Timetable, Window};
use shared::base::units::{self, Timestamp};
use shared::haproxy::op::HaproxyVersion;
use shared::spec::image::ImageName;
use shared::spec::{acme, edge, group, route, secret, traffic, volume};
use transport::pki::token::{Purpose, Token};
use transport::pki::{ca, site_certificate};

const CASES: usize = 1500;

#[track_caller]
fn parses<T: FromStr>(samples: &[&str]) {
    feed_text(samples, CASES, |text| text.parse::<T>().is_ok());
}

/// A value is stored as its text, so one that could not be read again would damage the store.
#[track_caller]
fn round_trips<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(samples: &[&str]) {
    feed_text(samples, CASES, |text| {
        let again = |value: T| assert_eq!(value.to_string().parse::<T>().unwrap(), value);
        text.parse().map(again).is_ok()
    });
}

#[test]
fn amounts_and_times() {
    round_trips::<units::Period>(&["500ms", "1m30s", "1.5h", "30d"]);
    round_trips::<units::PortRange>(&["20000-29999"]);
    round_trips::<group::Quota>(&["2", "50%"]);
    round_trips::<units::Cpu>(&["0.25", "250m", "4"]);
    parses::<units::Size>(&["128MiB", "1.5G", "4096 kB"]);
    parses::<group::Share>(&["0.5", "12.5%"]);
    parses::<Timestamp>(&["2026-03-01T09:30:00.5Z", "2026-03-01T09:30:00+01:00"]);
    parses::<HaproxyVersion>(&["2.6", "3.4.7-1~bpo12"]);
}

#[test]
fn names_and_addresses() {
    round_trips::<ids::ServiceName>(&["web-1"]);
    round_trips::<ids::NodeName>(&["node-1.example"]);
    round_trips::<ids::ReplicaId>(&["0123456789ab"]);
    round_trips::<Digest>(&[&Digest::of("x").to_string()]);
    round_trips::<route::Host>(&["Shop.example.com", "*.bücher.example"]);
    round_trips::<route::PathPrefix>(&["/api/v1"]);
    round_trips::<route::RequestPath>(&["/healthz?deep=1"]);
    parses::<route::Route>(&["shop.example.com/api", "*.example.com"]);
    round_trips::<shared::spec::settings::Listen>(&[":80", "127.0.0.1:8080", "[::1]:443"]);
    round_trips::<shared::spec::placement::NodeSelector>(&["node-1", "zone=a"]);
    round_trips::<volume::VolumeId>(&["db/1/data", "db/2/data.3"]);
    round_trips::<volume::MountPath>(&["data/1", "/var/lib/x"]);
    round_trips::<volume::HostPath>(&["/srv/data"]);
    round_trips::<traffic::Balance>(&["roundrobin"]);
    round_trips::<edge::Network>(&["10.0.0.0/8", "::1"]);
    round_trips::<acme::Email>(&["ops@example.com"]);
    round_trips::<acme::Directory>(&["https://ca.test:14000/dir"]);
    round_trips::<proxy_text::Token>(&["be_web"]);
    round_trips::<proxy_text::FileName>(&["routes.map"]);
    round_trips::<secret::SecretName>(&["db.password"]);
    parses::<secret::Opaque>(&["00ff7a"]);
}

#[test]
fn image_references_and_configurations() {
    let pinned = format!("registry.test/a/b:V1@{}", Digest::of("x"));
    feed_text(&["postgres:17", "[::1]:5000/web:x", "localhost/web", &pinned], 5000, |text| {
        let Ok(name) = text.parse::<ImageName>() else { return false };
        let url = format!("{}/manifests/{}", name.repository_url(), name.version());
        assert!(!url.contains(['?', '#', '@', ' ', '\n']) && !url.contains("/../"), "{url}");
        assert_eq!(name.digest().is_some(), text.contains('@'));
        true
    });
    let configuration = r#"{"config":{"ExposedPorts":{"5432/tcp":{},"53/udp":{}}}}"#;
    feed(&[configuration], CASES, |bytes| shared::spec::image::declared(bytes).is_ok());
}

#[test]
fn schedules_and_windows() {
    let times = ["1970-01-01T00:00:00Z", "2026-03-29T00:59:59Z", "9999-12-29T23:00:00Z"];
    let times = times.map(|time| time.parse::<Timestamp>().unwrap());
    let zone = || Some("Europe/Berlin".parse().unwrap());
    let patterns = ["30 2 * * *", "*/15 1-4 1,15 jan-jun tue", "0 0 L * 5#2", "0 9 15W * *"];
    feed_text(&[&patterns[..], &["*/20 * * * * *", "@daily"]].concat(), CASES, |text| {
        let Ok(pattern) = text.parse() else { return false };
        let timetable = Timetable { pattern, zone: zone() };
        assert!(timetable.due_after(times[0]).is_some(), "it is never due");
        for time in times.iter() {
            _ = timetable.due_after(*time);
        }
        true
    });
    feed_text(&patterns, CASES / 3, |text| {
        let Ok(pattern) = text.parse() else { return false };
        let window = Window { pattern, zone: zone() };
        for time in times.iter() {
            _ = (window.is_open(*time), window.opens_after(*time));
        }
        true
    });
    round_trips::<shared::base::schedule::ZoneName>(&["Europe/Berlin", "etc/gmt+1"]);
}

#[test]
fn env_files_tokens_and_certificates() {
    let lines = "# note\r\nexport A=1\nB=\"two\\n\" # words\nC='x y'\n";
    feed_text(&[lines], 5000, |text| {
        let _ = shared::fleet_file::env_file::read_for_compose(text);
        shared::fleet_file::env_file::read(text).is_ok()
    });
    let token = Token::generate(Purpose::Join, Digest::of("ca")).to_string();
    feed_text(&[&token], CASES, |text| Token::parse(Purpose::Join, text).is_ok());
    let request = ca::signing_request(&ca::new_key().unwrap()).unwrap();
    feed_text(&[&request], CASES / 3, |text| ca::SigningRequest::parse(text).is_ok());
    feed(&[kit::tls::TestCa::quick().issue(&["a.test"])], CASES / 3, |pem| {
        let text = String::from_utf8_lossy(pem);
        let _ = (site_certificate::ca_bundle(pem), site_certificate::fingerprints(&text));
        site_certificate::read(pem, pem).is_ok()
    });
}

/// With one round of key derivation, and damage only after the count of rounds, so that it is quick.
#[test]
fn a_forged_encrypted_stream_is_refused() {
    let mut rng = kit::mutation::rng();
    for _ in 0..CASES {
        let stream = [vec![1, 0, 0, 0, 1], kit::mutation::damaged(&[b'7'; 100], &mut rng)].concat();
        let opened = envelope::Decrypting::new(&stream[..], "passphrase");
        assert!(opened.and_then(|mut plain| plain.read_to_end(&mut Vec::new())).is_err());
    }
}
