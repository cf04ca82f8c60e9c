//! Where the `aws` provider gets its credentials.

use std::fs;

use jiff::{SignedDuration, Timestamp};
use tempfile::{TempDir, tempdir};

use crate::support::answers::{Account, refusal};
use crate::support::fake::{Fake, Reply};
use crate::support::*;

const CONTAINER: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";

async fn aws() -> Fake {
    Fake::start(|seen| Account::default().answer(seen)).await
}

async fn key_used(aws: &Fake, web: &Web) -> String {
    web.refresh(&[]).await;
    aws.seen().last().unwrap().key().to_owned()
}

fn role(key: &str, minutes: i64) -> Reply {
    let expiration = Timestamp::now() + SignedDuration::from_secs(minutes * 60);
    let role = serde_json::json!({
        "AccessKeyId": key, "SecretAccessKey": "role-secret", "Token": "role-token",
        "Expiration": expiration.to_string(),
    });
    Reply::new(200, role.to_string())
}

/// A container's endpoint that gives `replies` in turn, and then fails.
async fn container(replies: Vec<Reply>) -> Fake {
    let mut replies = replies.into_iter();
    Fake::start(move |_| replies.next().unwrap_or(Reply::new(500, ""))).await
}

fn home() -> TempDir {
    let home = tempdir().unwrap();
    fs::create_dir(home.path().join(".aws")).unwrap();
    let credentials = "[default]\r\naws_access_key_id = FILE ; why\r\naws_secret_access_key=s\r\n\
        [both]\naws_access_key_id=WINS\naws_secret_access_key=s\n[half]\naws_access_key_id=A\n";
    let config = "# Note\n[profile  ops] # why\naws_access_key_id=OPS\naws_secret_access_key=s\n\
        s3 =\n  aws_access_key_id=NESTED\n[profile both]\naws_access_key_id=LOSES\n\
        [profile role]\nrole_arn=arn\n[profile bare]\nregion=eu-west-1\n";
    fs::write(home.path().join(".aws/credentials"), credentials).unwrap();
    fs::write(home.path().join(".aws/config"), config).unwrap();
    home
}

#[tokio::test]
async fn sources_are_tried_in_order() {
    let (aws, home, container) = (aws().await, home(), container(vec![role("TASK", 60)]).await);
    let always = [("HOME", home.path().to_str().unwrap()), (CONTAINER, &container.url)];
    for (profile, variables, key) in [
        (None, &KEYS[..], "AKIDENVIRONMENT"),
        (Some("ops"), &KEYS, "OPS"),
        (None, &[], "FILE"),
        (None, &[("AWS_PROFILE", "both")], "WINS"),
        (Some("bare"), &[], "TASK"),
    ] {
        let web = Web::aws_with(&aws.url, profile, &[&always, variables].concat());
        assert_eq!(key_used(&aws, &web).await, key);
    }
}

#[tokio::test]
async fn a_broken_source_does_not_give_way_to_the_next() {
    let (aws, home) = (aws().await, home());
    let home = [("HOME", home.path().to_str().unwrap())];
    for (profile, variables, error) in [
        (None, &KEYS[..1], "AWS_SECRET_ACCESS_KEY is not"),
        (None, &[KEYS[0], KEYS[1], ("AWS_SESSION_TOKEN", "a\nb")], "not ASCII"),
        (None, &[("AWS_WEB_IDENTITY_TOKEN_FILE", "token")], "not supported"),
        (Some("absent"), &[], "no profile \"absent\""),
        (Some("half"), &[], "aws_secret_access_key is not"),
        (Some("role"), &[], "role_arn is not supported"),
        (Some("bare"), &[], "instance metadata is turned off"),
    ] {
        let web = Web::aws_with(&aws.url, profile, &[&home, variables].concat());
        assert_fails(web.try_refresh(&[]).await, error);
    }
    assert!(aws.seen().is_empty());
}

#[tokio::test]
async fn instance_metadata_is_asked_with_a_token_and_only_once() {
    let metadata = Fake::start(|seen| {
        let token = seen.headers.get("x-aws-ec2-metadata-token").map(String::as_str);
        let has_ttl = seen.headers.contains_key("x-aws-ec2-metadata-token-ttl-seconds");
        match (seen.line.as_str(), token) {
            ("PUT /latest/api/token", _) if has_ttl => Reply::new(200, "pass"),
            ("GET /latest/meta-data/iam/security-credentials/", Some("pass")) => {
                Reply::new(200, "fleet\n")
            }
            ("GET /latest/meta-data/iam/security-credentials/fleet", Some("pass")) => {
                role("INSTANCE", 60)
            }
            _ => Reply::new(401, ""),
        }
    })
    .await;
    let (aws, url) = (aws().await, format!("{}/", metadata.url));
    let variables =
        [("AWS_EC2_METADATA_DISABLED", "false"), ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &url)];
    let web = Web::aws_with(&aws.url, None, &variables);
    web.refresh(&[]).await;
    assert_eq!(key_used(&aws, &web).await, "INSTANCE");
    assert_eq!(aws.seen()[0].headers["x-amz-security-token"], "role-token");
    assert_eq!(metadata.seen().len(), 3);
}

#[tokio::test]
async fn credentials_are_renewed_before_they_expire_and_outlast_an_outage() {
    let (aws, container) = (aws().await, container(vec![role("OLD", 6), role("NEW", 60)]).await);
    let token = tempfile::NamedTempFile::new().unwrap();
    let file = ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", token.path().to_str().unwrap());
    let web = Web::aws_with(&aws.url, None, &[(CONTAINER, &container.url), file]);
    fs::write(&token, "first\n").unwrap();
    assert_eq!(key_used(&aws, &web).await, "OLD");

    fs::write(&token, "second\n").unwrap();
    skip_seconds(61).await;
    assert_eq!(key_used(&aws, &web).await, "NEW");
    let sent = container.seen().into_iter().map(|seen| seen.headers["authorization"].clone());
    assert_eq!(Vec::from_iter(sent), ["first", "second"]);

    skip_seconds(301).await;
    assert_eq!(key_used(&aws, &web).await, "NEW");
    assert_eq!(container.seen().len(), 5);
}

#[tokio::test]
async fn credentials_that_aws_calls_expired_are_replaced_at_once() {
    let aws = Fake::start(|seen| match seen.key() {
        "OLD" => refusal(403, "ExpiredToken", "Expired"),
        _ => Account::default().answer(seen),
    })
    .await;
    let container = container(vec![role("OLD", 60), role("NEW", 60)]).await;
    let web = Web::aws_with(&aws.url, None, &[(CONTAINER, &container.url)]);
    assert_eq!(key_used(&aws, &web).await, "NEW");
}

#[tokio::test]
async fn a_malformed_answer_is_not_quoted() {
    let (aws, container) = (aws().await, container(vec![Reply::new(200, "\"hush\"")]).await);
    let web = Web::aws_with(&aws.url, None, &[(CONTAINER, &container.url)]);
    assert!(!assert_fails(web.try_refresh(&[]).await, "holds no credentials").contains("hush"));
}
