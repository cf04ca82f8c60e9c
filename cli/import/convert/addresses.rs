//! Finds what stands as a host or a port in text of any language. It only looks, and changes nothing.

use super::known::{port_of_client, port_of_scheme};

/// Parts of a name that say that its value is a host.
#[rustfmt::skip]
const HOST_WORDS: [&str; 18] = [
    "host", "server", "addr", "url", "uri", "endpoint", "upstream", "broker", "node", "seed", "peer",
    "master", "target", "backend", "connect", "_pass", "proxy", "wait",
];
const OWN_HOSTS: [&str; 3] = ["localhost", "127.0.0.1", "0.0.0.0"];
/// Below this, `redis:7` and the like are versions.
const LOWEST_PORT: u16 = 21;
/// A longer line was not written by a person.
const MAX_LINE_BYTES: usize = 4096;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub host: String,
    pub port: Option<u16>,
    /// Of a URL.
    pub scheme: Option<String>,
}

impl Address {
    pub fn port_or_usual(&self) -> Option<u16> {
        self.port.or_else(|| port_of_scheme(self.scheme.as_deref()?))
    }
}

struct Word<'a> {
    before: &'a str,
    text: &'a str,
    after: &'a str,
}

fn words(line: &str) -> Vec<Word<'_>> {
    let is_in_name = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    let (mut all, mut done) = (Vec::new(), 0);
    while let Some(start) = line[done..].find(is_in_name).map(|at| done + at) {
        done = line[start..].find(|c| !is_in_name(c)).map_or(line.len(), |at| start + at);
        // As in `${HOST:-db}`.
        let start =
            start + usize::from(line[..start].ends_with(':') && line[start..].starts_with('-'));
        all.push(Word { before: &line[..start], text: &line[start..done], after: &line[done..] });
    }
    all
}

fn as_port(word: &Word) -> Option<u16> {
    word.text.parse().ok().filter(|port| *port >= LOWEST_PORT)
}

pub fn suggests_host(name: &str) -> bool {
    let name = name.to_lowercase();
    let is_other = ["server_name", "servername", "_password", "_passwd", "user", "node_env"];
    (["-h", "nc", "ping"].contains(&&*name) || HOST_WORDS.iter().any(|word| name.contains(word)))
        && !is_other.iter().any(|word| name.contains(word))
}

fn address_at(words: &[Word], index: usize) -> Option<Address> {
    let (Word { before, text, after }, next) = (&words[index], &words[index + 1..]);
    let is_joined =
        |next: &&Word| after.starts_with(':') && next.before.len() == before.len() + text.len() + 1;
    let joined = next.first().filter(is_joined);
    let port = joined.filter(|next| !next.after.starts_with('@')).and_then(as_port);
    let authority = before.rsplit_once("://").filter(|(_, rest)| {
        rest.is_empty() || (rest.ends_with(['@', ',']) && !rest.contains([' ', '"', '\'']))
    });
    let scheme = authority.map(|(start, _)| {
        let scheme = start.rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '+').next();
        scheme.unwrap_or_default().to_lowercase()
    });
    // Otherwise it is a user's name, a scheme, or a key.
    let is_host = !after.starts_with('@')
        && (port.is_some() || !after.starts_with(':') || after.starts_with(":$"));
    let is_announced = || {
        let mut earlier = words[..index].iter().rev().take(2);
        earlier.any(|word| suggests_host(word.text)) && !after.trim_start().starts_with(['(', '='])
    };
    let port = match () {
        () if !is_host => return None,
        () if scheme.is_some() => port,
        () if before.ends_with('/') && !before.ends_with("/dev/tcp/") => return None,
        () if port.is_some() => port,
        () if after.starts_with(":$") => None,
        () if before.ends_with("/dev/tcp/") || is_announced() => match next {
            [flag, port, ..] if ["-p", "port", "--port"].contains(&&*flag.text.to_lowercase()) => {
                as_port(port)
            }
            [port, ..] if after.starts_with([' ', '/']) => as_port(port),
            _ => None,
        },
        () => return None,
    };
    Some(Address { host: text.to_lowercase(), port, scheme })
}

/// Each place where a name that `is_known` is used as a host. Comments do not count.
pub fn find(text: &str, is_known: &dyn Fn(&str) -> bool) -> Vec<Address> {
    let mut found = Vec::new();
    for words in lines(text).map(words) {
        let places = (0..words.len()).filter(|index| is_known(words[*index].text));
        found.extend(places.filter_map(|index| address_at(&words, index)));
    }
    found
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    let is_comment = |line: &str| ["#", "//", "* ", ";"].iter().any(|it| line.starts_with(it));
    text.lines()
        .map(str::trim)
        .filter(move |line| line.len() <= MAX_LINE_BYTES && !is_comment(line))
}

/// What a health check asks of its own container.
pub fn probed(check: &str, own_names: &[String]) -> Vec<Address> {
    let is_own = |host: &str| OWN_HOSTS.contains(&host) || own_names.iter().any(|it| it == host);
    let mut found = find(check, &is_own);
    let words: Vec<_> = lines(check).flat_map(words).collect();
    let own = |port| Address { host: OWN_HOSTS[0].into(), port: Some(port), scheme: None };
    let after = |flags: &[&str]| {
        let pair = words.windows(2).find(|pair| flags.contains(&pair[0].text));
        pair.map(|pair| &pair[1])
    };
    if let Some(usual) = words.iter().find_map(|word| port_of_client(word.text)) {
        let flag = if usual == 3306 { "-P" } else { "-p" };
        if after(&["-h", "--host"]).is_none_or(|host| is_own(host.text)) {
            found.push(own(after(&[flag, "--port"]).and_then(as_port).unwrap_or(usual)));
        }
    } else if words.iter().any(|word| ["curl", "wget"].contains(&word.text)) {
        let is_bare = |word: &Word| {
            OWN_HOSTS.contains(&word.text)
                && word.before.ends_with(' ')
                && !word.after.starts_with(':')
        };
        found.extend((found.is_empty() && words.iter().any(is_bare)).then(|| own(80)));
        found.iter_mut().for_each(|it| _ = it.scheme.get_or_insert("http".into()));
    }
    found
}

/// The ports in `0.0.0.0:8000`, `[::]:8000`, `+:8000` and `--bind :8000`.
pub fn bound(text: &str) -> Vec<u16> {
    let starts = ["0.0.0.0:", "[::]:", "//+:", "//*:", " :", "=:"];
    let is_bound = |word: &Word| {
        // A debugger listens only now and then.
        let option = word.before.rsplit(' ').next().unwrap_or_default();
        starts.iter().any(|it| word.before.ends_with(it)) && !option.contains("inspect")
    };
    lines(text).flat_map(words).filter(is_bound).filter_map(|word| as_port(&word)).collect()
}

/// The ports in `--port 8000` and `listen 8000`, which a client may have too.
pub fn hinted(text: &str) -> Vec<u16> {
    let port = |pair: &[Word]| {
        let is_hint =
            ["--port", "listen", "Listen", "runserver", "http.server"].contains(&pair[0].text);
        as_port(&pair[1]).filter(|_| is_hint)
    };
    lines(text)
        .flat_map(|line| words(line).windows(2).filter_map(port).collect::<Vec<_>>())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ports(found: Vec<Address>) -> Vec<u16> {
        found.iter().map(|it| it.port_or_usual().unwrap_or(0)).collect()
    }

    #[test]
    fn a_name_is_found_only_where_it_stands_as_a_host() {
        for (text, expected) in [
            ("postgres://db:db@db/db", &[5432][..]),
            ("jdbc:mysql://db:3307/shop mongodb://a:1,db:27018", &[3307, 27018]),
            ("fastcgi_pass db:9000; proxy_pass http://db;", &[9000, 80]),
            ("- targets: ['db:9100']", &[9100]),
            ("Redis(host='db', port=6379)", &[6379]),
            ("until nc -z db 5432; psql -h db -U x", &[5432, 0]),
            ("getenv(\"DB_HOST\", \"db\") ${DB_HOST:-db} db:${PORT}", &[0, 0, 0]),
            ("root@tcp(db:3306)/x </dev/tcp/db/81", &[3306, 81]),
            ("const db = require('./db'); db.connect(); image: db:17, library/db:2022", &[]),
            ("# http://db:80\nserver_name db; http://db.example.com:80 http://x/db db: 80 é", &[]),
        ] {
            assert_eq!(ports(find(text, &|host| host == "db")), expected, "{text}");
        }
    }

    #[test]
    fn a_health_check_shows_a_port_only_if_it_asks_its_own_container() {
        for (check, expected) in [
            ("curl -f http://localhost/up", &[80][..]),
            ("wget -qO- 127.0.0.1:3000/up", &[3000]),
            ("curl localhost", &[80]),
            ("nc -z web 8080", &[8080]),
            ("pg_isready -p 5433", &[5433]),
            ("pg_isready -h db", &[]),
            ("curl http://api:8000", &[]),
            ("celery inspect ping", &[]),
        ] {
            assert_eq!(ports(probed(check, &["web".into()])), expected, "{check}");
        }
    }
}
