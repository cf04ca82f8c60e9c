//! What well-known images do, for when this machine's Docker does not have them.

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Others call it, and it should not face the world.
    Store,
    /// It speaks HTTP on its first port.
    Web,
    /// The same, and it calls whichever services its user types in.
    Console,
    Other,
}

pub struct KnownImage {
    /// Without registry, folders and tag.
    names: &'static str,
    pub kind: Kind,
    /// It always listens on the first.
    pub ports: &'static [u16],
    /// A command that has one of these words still starts the server.
    programs: &'static str,
    /// Where it declares that it keeps data.
    volumes: &'static str,
}

const fn image(
    names: &'static str,
    kind: Kind,
    ports: &'static [u16],
    programs: &'static str,
    volumes: &'static str,
) -> KnownImage {
    KnownImage { names, kind, ports, programs, volumes }
}

use Kind::{Console, Other, Store, Web};

#[rustfmt::skip]
const IMAGES: &[KnownImage] = &[
    image("postgres postgis pgvector", Store, &[5432], "postgres", "/var/lib/postgresql/data"),
    image("postgresql timescaledb timescaledb-ha pgautoupgrade", Store, &[5432], "postgres", ""),
    image("mysql mariadb mysql-server percona", Store, &[3306], "mysqld mariadbd", "/var/lib/mysql"),
    image("azure-sql-edge mssql", Store, &[1433], "sqlservr", ""),
    image("redis valkey keydb redismod redis-stack redis-stack-server", Store, &[6379], "redis-server valkey-server keydb-server", "/data"),
    image("mongo", Store, &[27017], "mongod", "/data/db /data/configdb"),
    image("mongodb mongodb-community-server", Store, &[27017], "mongod", ""),
    image("memcached", Store, &[11211], "memcached", ""),
    image("rabbitmq", Store, &[5672], "rabbitmq-server", "/var/lib/rabbitmq"),
    image("elasticsearch opensearch", Store, &[9200, 9300], "elasticsearch opensearch", ""),
    image("clickhouse clickhouse-server", Store, &[8123, 9000], "clickhouse-server", "/var/lib/clickhouse"),
    image("cassandra", Store, &[9042], "cassandra", "/var/lib/cassandra"),
    image("couchdb", Store, &[5984], "couchdb", "/opt/couchdb/data"),
    image("zookeeper cp-zookeeper", Store, &[2181], "zkServer.sh", ""),
    image("etcd", Store, &[2379], "etcd", ""),
    image("nats", Store, &[4222], "nats-server", ""),
    image("kafka cp-kafka redpanda", Other, &[9092], "redpanda", ""),
    image("eclipse-mosquitto", Other, &[1883], "mosquitto", ""),
    image("logstash", Other, &[9600], "logstash", ""),
    image("mailhog mailpit", Web, &[8025, 1025], "", ""),
    image("nginx openresty", Web, &[80], "nginx nginx-debug openresty", ""),
    image("nginx-unprivileged tomcat", Web, &[8080], "nginx catalina.sh", ""),
    image("httpd caddy whoami drupal pihole", Web, &[80], "httpd-foreground caddy", ""),
    image("wordpress nextcloud joomla matomo", Web, &[80], "apache2-foreground", "/var/www/html"),
    image("ghost", Web, &[2368], "node", "/var/lib/ghost/content"),
    image("gitea forgejo", Web, &[3000, 22], "", ""),
    image("influxdb", Web, &[8086], "influxd", ""),
    image("minio", Web, &[9000], "server", "/data"),
    image("meilisearch", Web, &[7700], "meilisearch", ""),
    image("keycloak", Web, &[8080], "start start-dev", ""),
    image("registry", Web, &[5000], "serve", "/var/lib/registry"),
    image("prometheus", Web, &[9090], "prometheus", "/prometheus"),
    image("alertmanager", Web, &[9093], "alertmanager", "/alertmanager"),
    image("node-exporter", Web, &[9100], "node_exporter", ""),
    image("cadvisor", Web, &[8080], "cadvisor", ""),
    image("gotenberg", Web, &[3000], "gotenberg", ""),
    image("tika", Web, &[9998], "", ""),
    image("immich-machine-learning", Web, &[3003], "", ""),
    image("loki", Web, &[3100], "loki", ""),
    image("kibana opensearch-dashboards", Console, &[5601], "kibana", ""),
    image("grafana grafana-oss grafana-enterprise metabase", Console, &[3000], "grafana", ""),
    image("adminer", Console, &[8080], "php", ""),
    image("phpmyadmin", Console, &[80], "apache2-foreground", ""),
    image("pgadmin4", Console, &[80], "", "/var/lib/pgadmin"),
    image("mongo-express redis-commander", Console, &[8081], "", ""),
    image("redisinsight", Console, &[5540], "", ""),
    image("uptime-kuma", Console, &[3001], "node", ""),
    image("nginx-proxy-manager", Console, &[80, 81, 443], "", ""),
];
// These go by the tag.
const POSTGRES_18: KnownImage = image("", Store, &[5432], "postgres", "/var/lib/postgresql");
const PHP_APACHE: KnownImage = image("", Web, &[80], "apache2-foreground", "");
const PHP_FPM: KnownImage = image("", Other, &[9000], "php-fpm", "");
const PHP_FPM_SITE: KnownImage = image("", Other, &[9000], "php-fpm", "/var/www/html");

/// Without its registry, folders and digest, and then its tag.
pub fn name_and_tag(image: &str) -> (&str, &str) {
    let image = image.split('@').next().unwrap_or_default();
    let last = image.rsplit('/').next().unwrap_or_default();
    let (name, tag) = last.split_once(':').unwrap_or((last, ""));
    (if image.contains("/mssql/server") { "mssql" } else { name }, tag)
}

impl KnownImage {
    pub fn of(image: &str) -> Option<&'static Self> {
        let (name, tag) = name_and_tag(image);
        let listed = IMAGES.iter().find(|it| it.names.split(' ').any(|it| it == name));
        let is_site = listed.is_some_and(|it| it.volumes == PHP_FPM_SITE.volumes);
        let major = tag.split(['.', '-']).next().and_then(|major| major.parse::<u32>().ok());
        match name {
            "postgres" if major.is_none_or(|major| major >= 18) => Some(&POSTGRES_18),
            "php" if tag.contains("apache") => Some(&PHP_APACHE),
            _ if is_site && tag.contains("fpm") => Some(&PHP_FPM_SITE),
            _ if is_site && tag.starts_with("cli") => None,
            _ if tag.contains("fpm") || name.ends_with("-fpm") => Some(&PHP_FPM),
            _ => listed,
        }
    }

    pub fn is_started_by(&self, command: &[String]) -> bool {
        let words = command.iter().flat_map(|word| word.split_whitespace());
        let mut names = words.filter_map(|word| word.rsplit('/').next());
        names.any(|name| self.programs.split_whitespace().any(|it| it == name))
    }

    pub fn volumes(&self) -> impl Iterator<Item = &'static str> {
        self.volumes.split_whitespace()
    }
}

/// The port that a URL means if it has none.
pub fn port_of_scheme(scheme: &str) -> Option<u16> {
    Some(match scheme.split('+').next()? {
        "http" | "ws" => 80,
        "https" | "wss" => 443,
        "postgres" | "postgresql" | "postgis" => 5432,
        "mysql" | "mysql2" | "mariadb" => 3306,
        "redis" | "rediss" | "valkey" => 6379,
        "mongodb" => 27017,
        "amqp" | "pyamqp" => 5672,
        "nats" => 4222,
        "mqtt" => 1883,
        "smtp" => 25,
        "ldap" => 389,
        _ => return None,
    })
}

/// The port that a health check's program asks, unless it is told another.
pub fn port_of_client(program: &str) -> Option<u16> {
    Some(match program {
        "pg_isready" | "psql" => 5432,
        "mysqladmin" | "mariadb-admin" | "mysql" | "mariadb" => 3306,
        "redis-cli" | "valkey-cli" => 6379,
        "mongo" | "mongosh" => 27017,
        "rabbitmq-diagnostics" | "rabbitmqctl" => 5672,
        "php-fpm-healthcheck" => 9000,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_image_is_known_however_it_is_written() {
        for image in ["traefik", "traefik:v3", "registry:5000/a/traefik:v3", "traefik@sha256:0"] {
            assert_eq!(super::name_and_tag(image).0, "traefik", "{image}");
        }
    }
}
