//! The `aws` provider against moto.

use shared::wire::provider::InstanceState::{Attached, Detached};
use shared::wire::provider::{Call, HealthChecks, Inventory};
use tidewall_providers::{Settings, open_in};

use crate::support::moto::{Moto, element};
use crate::support::*;

fn sizes(inventory: &Inventory) -> (u32, usize) {
    (inventory.desired, ids_in(inventory, Attached).len())
}

async fn ec2_state(moto: &Moto, id: &str) -> String {
    let xml = moto.ask("ec2", &format!("DescribeInstances&InstanceId.1={id}")).await;
    element(xml.split_once("<instanceState>").unwrap().1, "name").to_owned()
}

/// moto checks signatures and permissions here, so this also proves the manual's policy.
#[tokio::test]
async fn a_group_is_grown_replaced_and_shrunk_under_the_documented_policy() {
    let moto = Moto::start().await;
    moto.create_group("web", 1).await;
    let manual = std::fs::read_to_string(repository().join("docs/providers.md")).unwrap();
    let policy = manual.split("```").find(|block| block.contains("\"Statement\"")).unwrap();
    let policy = String::from_iter(form_urlencoded::byte_serialize(&policy.as_bytes()[4..]));
    moto.ask("iam", "CreateUser&UserName=t").await;
    moto.ask("iam", &format!("PutUserPolicy&UserName=t&PolicyName=p&PolicyDocument={policy}"))
        .await;
    let key = moto.ask("iam", "CreateAccessKey&UserName=t").await;
    moto.enforce_iam().await;
    let signing_with = |secret| {
        let id = ("AWS_ACCESS_KEY_ID", element(&key, "AccessKeyId"));
        Web::aws_with(&moto.url, None, &[id, ("AWS_SECRET_ACCESS_KEY", secret)])
    };
    assert_fails(signing_with("wrong").try_refresh(&[]).await, "SignatureDoesNotMatch");
    let web = signing_with(element(&key, "SecretAccessKey"));

    web.twice(resize(3)).await;
    let grown = web.refresh(&[]).await;
    assert_eq!((sizes(&grown), grown.min, grown.max), ((3, 3), Some(0), Some(9)));
    for instance in &grown.instances {
        assert!(instance.address.is_some() && instance.launched_at.is_some() && !instance.outdated);
    }
    let known @ [a, b, c] = <[&str; 3]>::try_from(ids_in(&grown, Attached)).unwrap();
    assert_fails(web.call(resize(2)).await, "fewer than the 3 instances");

    assert_eq!((grown.health_checks, grown.balanced), (Some(HealthChecks::Active), false));
    web.twice(Call::SuspendHealthChecks).await;
    assert_eq!(web.refresh(&known).await.health_checks, Some(HealthChecks::Suspended));
    web.twice(Call::ResumeHealthChecks).await;
    assert_eq!(web.refresh(&known).await.health_checks, Some(HealthChecks::Active));

    web.twice(detach(a)).await;
    let detached = web.refresh(&known).await;
    assert_eq!((sizes(&detached), ids_in(&detached, Detached)), ((3, 3), vec![a]));
    assert!(detached.instances.iter().all(|instance| !instance.outdated));

    web.twice(attach(a)).await;
    assert_eq!(sizes(&web.refresh(&known).await), (4, 4));

    web.twice(pre_drain(a)).await;
    web.twice(terminate(a, true)).await;
    // A restarted coordinator remembers nothing of the first request.
    signing_with(element(&key, "SecretAccessKey")).twice(terminate(a, true)).await;
    assert_eq!(sizes(&web.refresh(&known).await), (3, 3));

    web.twice(terminate(b, false)).await;
    web.twice(detach(c)).await;
    web.twice(terminate(c, true)).await;
    let last = web.refresh(&known).await;
    assert_eq!((sizes(&last), last.instances.len()), ((3, 3), 3));
    assert!(last.instances.iter().all(|instance| !known.contains(&instance.id.as_str())));
    assert_fails(web.call(attach(c)).await, "has been terminated");
}

#[tokio::test]
async fn calls_reach_only_the_groups_own_instances() {
    let moto = Moto::start().await;
    let web = Web::aws(&moto.url);
    assert_fails(web.try_refresh(&[]).await, "no Auto Scaling group \"web\" in eu-west-1");
    assert_fails(web.call(resize(1)).await, "no Auto Scaling group");

    moto.create_group("web", 0).await;
    moto.create_group("other", 1).await;
    assert_eq!(web.refresh(&[]).await.instances, []);
    let settings = Settings::Aws {
        region: "eu-west-1".into(),
        auto_scaling_group: Some("other".into()),
        endpoint: Some(moto.url.clone()),
        profile: None,
    };
    let variables = KEYS.into_iter().chain([("AWS_EC2_METADATA_DISABLED", "true")]);
    let owner = Web::new(open_in(&settings, variables.collect()).unwrap());
    let theirs = owner.refresh(&[]).await.instances[0].id.to_string();
    for call in [detach(&theirs), attach(&theirs), pre_drain(&theirs), terminate(&theirs, true)] {
        assert_fails(web.call(call).await, "belongs to the Auto Scaling group \"other\"");
    }
    assert_eq!(ec2_state(&moto, &theirs).await, "running");

    owner.twice(pre_drain(&theirs)).await;
    let attribute = "Attribute=instanceInitiatedShutdownBehavior";
    let xml = moto
        .ask("ec2", &format!("DescribeInstanceAttribute&InstanceId={theirs}&{attribute}"))
        .await;
    assert_eq!(element(&xml, "value"), "terminate");
    owner.twice(detach(&theirs)).await;
    owner.twice(terminate(&theirs, false)).await;
    assert_eq!(ec2_state(&moto, &theirs).await, "terminated");
}

/// moto says of every attached instance that it came from the template's default version.
#[tokio::test]
async fn a_new_template_version_outdates_instances_only_if_the_group_would_launch_it() {
    let moto = Moto::start().await;
    moto.create_group("web", 1).await;
    let web = Web::aws(&moto.url);
    let data = "LaunchTemplateData.ImageId=ami-87654321&LaunchTemplateData.InstanceType=t3.nano";
    moto.ask("ec2", &format!("CreateLaunchTemplateVersion&LaunchTemplateName=base&{data}")).await;
    for (version, outdated) in [("$Default", false), ("$Latest", true), ("1", false), ("2", true)] {
        let form = format!(
            "UpdateAutoScalingGroup&AutoScalingGroupName=web\
             &LaunchTemplate.LaunchTemplateName=base&LaunchTemplate.Version={version}"
        );
        moto.ask("autoscaling", &form).await;
        assert_eq!(web.refresh(&[]).await.instances[0].outdated, outdated, "{version}");
    }
}

#[tokio::test]
async fn instances_on_later_pages_are_found() {
    let moto = Moto::start().await;
    moto.create_group("web", 0).await;
    // moto pages by reservation, so each is launched alone.
    let mut known = Vec::new();
    for _ in 0..103 {
        let xml = moto.ask("ec2", "RunInstances&ImageId=ami-12345678&MinCount=1&MaxCount=1").await;
        known.push(element(&xml, "instanceId").to_owned());
    }
    let known: Vec<_> = known.iter().map(String::as_str).collect();
    let inventory = Web::aws(&moto.url).refresh(&known).await;
    assert_eq!(ids_in(&inventory, Detached).len(), 103);
    assert!(inventory.instances.iter().all(|instance| instance.address.is_some()));
}
