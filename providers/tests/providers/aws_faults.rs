//! The `aws` provider when AWS throttles, fails or makes no sense.

use crate::support::answers::*;
use crate::support::fake::{Fake, Reply};
use crate::support::*;

const GROUPS: &str = "DescribeAutoScalingGroups";
const TERMINATE: &str = "TerminateInstanceInAutoScalingGroup";

/// Gives `faults` to the first requests for `action`. The account never changes.
async fn failing(action: &'static str, faults: Vec<Reply>) -> (Fake, Web) {
    let mut faults = faults.into_iter();
    let fake = Fake::start(move |seen| {
        let fault = if seen.action() == action { faults.next() } else { None };
        let launches = "<LaunchTemplate><LaunchTemplateId>lt-a</LaunchTemplateId></LaunchTemplate>";
        let account = Account { launches: launches.into(), ..Account::with_one_in_service() };
        fault.unwrap_or_else(|| account.answer(seen))
    })
    .await;
    let web = Web::aws(&fake.url);
    (fake, web)
}

#[tokio::test]
async fn passing_faults_are_retried() {
    for faults in [
        vec![refusal(400, "Throttling", "Rate exceeded"), Reply::new(502, "<html>")],
        vec![ec2_refusal(503, "RequestLimitExceeded", "Slow down"), Reply::HangUp],
    ] {
        let (fake, web) = failing(GROUPS, faults).await;
        assert_eq!(web.refresh(&[]).await.instances.len(), 1);
        assert_eq!(fake.count(GROUPS), 3);
    }
}

#[tokio::test]
async fn any_request_that_keeps_failing_fails_the_refresh() {
    for action in [GROUPS, "DescribeInstances", "DescribeLaunchTemplates"] {
        let (fake, web) = failing(action, vec![ec2_refusal(500, "InternalError", "Oh"); 9]).await;
        assert_fails(web.try_refresh(&[]).await, &format!("{action} failed: InternalError: Oh"));
        assert_eq!(fake.count(action), 3);
    }
}

#[tokio::test]
async fn a_refusal_is_not_retried_and_shows_no_secret() {
    let message = "It should have been\nx-amz-security-token:session-token environment-secret";
    let fake = Fake::start(|_| refusal(403, "SignatureDoesNotMatch", message)).await;
    let variables = [KEYS[0], KEYS[1], ("AWS_SESSION_TOKEN", "session-token")];
    assert_eq!(
        Web::aws_with(&fake.url, None, &variables).try_refresh(&[]).await.unwrap_err(),
        "DescribeAutoScalingGroups failed: SignatureDoesNotMatch: It should have been \
         x-amz-security-token:[hidden] [hidden]"
    );
    assert_eq!(fake.count(GROUPS), 1);
}

#[tokio::test]
async fn garbage_never_passes_for_an_empty_list_or_for_success() {
    for body in [
        "",
        "{}",
        "<html><reservationSet/></html>",
        "<DescribeInstancesResponse/>",
        "<DescribeInstancesResponse><reservationSet/>",
        "<DescribeInstancesResponse><reservationSet><item>",
    ] {
        let (_fake, web) = failing("DescribeInstances", vec![Reply::new(200, body); 3]).await;
        assert_fails(web.try_refresh(&[]).await, "cannot read the answer");
    }
    let (_fake, web) = failing("DetachInstances", vec![Reply::new(200, "<html/>"); 3]).await;
    assert_fails(web.call(detach("i-1")).await, "not a DetachInstancesResponse");
}

#[tokio::test]
async fn an_endless_answer_is_cut_off() {
    let (_fake, web) = failing(GROUPS, vec![Reply::new(200, " ".repeat(33 << 20)); 3]).await;
    assert_fails(web.try_refresh(&[]).await, "the answer is over");
    let page = empty_page(GROUPS, "AutoScalingGroups", "again");
    let (_fake, web) = failing(GROUPS, vec![page; 501]).await;
    assert_fails(web.try_refresh(&[]).await, "more than 500 pages");
}

#[tokio::test]
async fn an_empty_first_page_is_followed() {
    let (fake, web) = failing(GROUPS, vec![empty_page(GROUPS, "AutoScalingGroups", "a+b")]).await;
    assert_eq!(web.refresh(&[]).await.instances.len(), 1);
    assert_eq!(fake.seen()[1].form["NextToken"], "a+b");

    let action = "DescribeAutoScalingInstances";
    let (fake, web) = failing(action, vec![empty_page(action, "AutoScalingInstances", "t")]).await;
    web.call(terminate("i-1", true)).await.unwrap();
    assert_eq!(fake.count(TERMINATE), 1);
}

#[tokio::test]
async fn a_wrong_clock_is_allowed_for() {
    let expired = refusal(400, "RequestExpired", "Late");
    let dated = expired.with_header("date: Sat, 01 Jun 2019 12:00:00 GMT");
    let (fake, web) = failing(GROUPS, vec![dated]).await;
    web.refresh(&[]).await;
    let on_their_day = |seen: &fake::Seen| seen.headers["x-amz-date"].starts_with("20190601T12");
    assert_eq!(Vec::from_iter(fake.seen().iter().map(on_their_day)), [false, true, true, true]);
}

#[tokio::test]
async fn a_terminate_whose_answer_is_lost_is_seen_to_have_worked() {
    let mut account = Account::with_one_in_service();
    let fake = Fake::start(move |seen| {
        if seen.action() != TERMINATE {
            return account.answer(seen);
        }
        account.members = vec![member("i-1", "Terminating:Wait", "")];
        Reply::HangUp
    })
    .await;
    Web::aws(&fake.url).twice(terminate("i-1", true)).await;
    assert_eq!((fake.count(TERMINATE), fake.count("TerminateInstances")), (1, 0));
}

#[tokio::test]
async fn a_terminate_in_doubt_is_repeated_only_once_it_has_had_time_to_show() {
    let (fake, web) = failing(TERMINATE, vec![refusal(500, "InternalFailure", "Oh")]).await;
    assert_fails(web.call(terminate("i-1", true)).await, "InternalFailure");
    assert_fails(web.call(terminate("i-1", true)).await, "may yet take effect");
    assert_eq!(fake.count(TERMINATE), 1);

    skip_seconds(61).await;
    web.twice(terminate("i-1", true)).await;
    assert_eq!(fake.count(TERMINATE), 2, "a stale description undid an accepted request");
}

#[tokio::test]
async fn a_terminate_that_the_caller_gave_up_on_is_in_doubt() {
    let (fake, web) = failing(TERMINATE, vec![Reply::Never]).await;
    tokio::select! {
        ended = web.call(terminate("i-1", true)) => panic!("{ended:?}"),
        () = wait_for(|| (fake.count(TERMINATE) == 1).then_some(())) => {}
    }
    assert_fails(web.call(terminate("i-1", true)).await, "may yet take effect");
    assert_eq!(fake.count(TERMINATE), 1);
}

#[tokio::test]
async fn a_throttled_terminate_is_sent_again() {
    let (fake, web) = failing(TERMINATE, vec![refusal(400, "Throttling", "Rate exceeded")]).await;
    web.call(terminate("i-1", true)).await.unwrap();
    assert_eq!(fake.count(TERMINATE), 2);
}
