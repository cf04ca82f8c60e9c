//! Where requests go.

use anyhow::{Context, ensure};
use reqwest::Url;
use shared::base::text::quoted;

#[derive(Debug, Clone, Copy)]
pub enum AwsService {
    AutoScaling,
    Ec2,
}

impl AwsService {
    /// In its host name, and in signatures.
    pub fn name(self) -> &'static str {
        match self {
            Self::AutoScaling => "autoscaling",
            Self::Ec2 => "ec2",
        }
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::AutoScaling => "2011-01-01",
            Self::Ec2 => "2016-11-15",
        }
    }
}

pub struct AwsTarget {
    pub region: String,
    auto_scaling: Url,
    ec2: Url,
}

impl AwsTarget {
    pub fn new(region: &str, endpoint: Option<&str>) -> anyhow::Result<Self> {
        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        ensure!(
            region.len() <= 63
                && region.chars().all(plain)
                && region.starts_with(|c: char| c.is_ascii_lowercase())
                // A zone, which ends in a letter, is the likely mistake.
                && (endpoint.is_some() || region.ends_with(|c: char| c.is_ascii_digit())),
            "`region` is {}, which is not a region such as \"eu-west-1\"",
            quoted(region)
        );
        let url = |service| endpoint.map_or_else(|| public_url(service, region), given_url);
        let (auto_scaling, ec2) = (url(AwsService::AutoScaling)?, url(AwsService::Ec2)?);
        Ok(Self { region: region.to_owned(), auto_scaling, ec2 })
    }

    pub fn url(&self, service: AwsService) -> &Url {
        match service {
            AwsService::AutoScaling => &self.auto_scaling,
            AwsService::Ec2 => &self.ec2,
        }
    }
}

fn public_url(service: AwsService, region: &str) -> anyhow::Result<Url> {
    let domain = match region.split('-').next() {
        Some("cn") => "amazonaws.com.cn",
        Some("eusc") => "amazonaws.eu",
        _ => "amazonaws.com",
    };
    let url = format!("https://{}.{region}.{domain}/", service.name());
    url.parse().context("`region` does not make a host name")
}

/// The value stays out of the messages, since it may hold a password.
fn given_url(endpoint: &str) -> anyhow::Result<Url> {
    let url = Url::parse(endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("`endpoint` is not a URL that starts with https:// or http://")?;
    ensure!(
        url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
            && url.fragment().is_none(),
        "`endpoint` cannot have a user, a password, a query or a fragment"
    );
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_gives_each_service_its_host() {
        let url = |region, service| AwsTarget::new(region, None).unwrap().url(service).to_string();
        assert_eq!(url("eu-west-1", AwsService::Ec2), "https://ec2.eu-west-1.amazonaws.com/");
        assert_eq!(
            url("cn-north-1", AwsService::AutoScaling),
            "https://autoscaling.cn-north-1.amazonaws.com.cn/"
        );
        assert!(AwsTarget::new("eu-west-1a", None).is_err());
    }
}
