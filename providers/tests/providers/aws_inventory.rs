//! The `aws` provider's reading of states and launch settings that moto does not have.

use std::sync::{Arc, Mutex};

use shared::wire::provider::InstanceState::{Attached, Detached, Terminating};

use crate::support::answers::*;
use crate::support::fake::Fake;
use crate::support::*;

async fn serve(account: Account) -> (Fake, Web) {
    let fake = Fake::start(move |seen| account.answer(seen)).await;
    let web = Web::aws(&fake.url);
    (fake, web)
}

fn tag(name: &str, content: &str) -> String {
    format!("<{name}>{content}</{name}>")
}

fn choice(id: &str, version: &str) -> String {
    tag("LaunchTemplateId", id) + &tag("Version", version)
}

fn launched(id: &str, kind: &str, template: &str, version: &str) -> String {
    let origin = tag("InstanceType", kind) + &tag("LaunchTemplate", &choice(template, version));
    member(id, "InService", &origin)
}

fn mixed(overrides: &[String]) -> String {
    let overrides: String = overrides.iter().map(|each| tag("member", each)).collect();
    let base = tag("LaunchTemplateSpecification", &choice("lt-a", "$Latest"));
    tag("MixedInstancesPolicy", &tag("LaunchTemplate", &(base + &tag("Overrides", &overrides))))
}

async fn outdated(account: Account, known: &[&str]) -> Vec<String> {
    let instances = serve(account).await.1.refresh(known).await.instances;
    instances.iter().filter(|each| each.outdated).map(|each| each.id.to_string()).collect()
}

#[tokio::test]
async fn each_lifecycle_state_has_its_meaning() {
    let members = vec![
        member("i-1", "Pending:Wait", ""),
        member("i-2", "Standby", ""),
        member("i-3", "Detaching", ""),
        member("i-4", "Warmed:Stopped", ""),
        member("i-5", "Terminating:Wait", ""),
        member("i-6", "InService", ""),
    ];
    let machines = vec![
        machine("i-6", "terminated", ""),
        machine("i-7", "stopped", ""),
        machine("i-8", "shutting-down", ""),
        machine("i-9", "terminated", ""),
    ];
    let (fake, web) = serve(Account { members, machines, ..Account::default() }).await;
    let inventory = web.refresh(&["i-7", "i-8", "i-9"]).await;
    assert_eq!(ids_in(&inventory, Attached), ["i-1"]);
    assert_eq!(ids_in(&inventory, Detached), ["i-2", "i-3", "i-4", "i-7"]);
    assert_eq!(ids_in(&inventory, Terminating), ["i-5", "i-8"]);

    assert_fails(web.call(attach("i-2")).await, "on standby");
    web.call(terminate("i-2", true)).await.unwrap();
    assert_eq!(fake.seen().last().unwrap().form["ShouldDecrementDesiredCapacity"], "false");
}

#[tokio::test]
async fn an_instance_that_nothing_shows_is_kept_for_a_while() {
    let address = tag("privateIpAddress", "10.0.0.7");
    let machines = vec![machine("i-1", "running", &address), machine("i-2", "terminated", "")];
    let account = Arc::new(Mutex::new(Account { machines, ..Account::default() }));
    let served = account.clone();
    let fake = Fake::start(move |seen| served.lock().unwrap().answer(seen)).await;
    let (web, known) = (Web::aws(&fake.url), ["i-1", "i-2", "i-3"]);
    let first = web.refresh(&known).await;
    assert_eq!(ids_in(&first, Detached), ["i-1", "i-3"]);

    account.lock().unwrap().machines.clear();
    assert_eq!(web.refresh(&known).await, first);
    skip_seconds(301).await;
    assert_eq!(web.refresh(&known).await.instances, []);
}

#[tokio::test]
async fn ids_are_sent_in_batches() {
    let (fake, web) = serve(Account::default()).await;
    let known: Vec<_> = (0..450).map(|n| format!("i-{n}")).collect();
    web.refresh(&Vec::from_iter(known.iter().map(String::as_str))).await;
    let ids = |seen: &fake::Seen| seen.form.keys().filter(|key| key.contains(".Value.")).count();
    assert_eq!(Vec::from_iter(fake.seen().iter().map(ids)), [0, 200, 200, 50]);
}

#[tokio::test]
async fn only_the_version_that_the_group_launches_is_current() {
    let mut members =
        Vec::from(["1", "2", "3"].map(|v| launched(&format!("v{v}"), "t", "lt-a", v)));
    members.push(launched("x", "t", "lt-b", "2"));
    for (version, expected) in [
        ("1", ["v2", "v3", "x"]),
        ("$Default", ["v1", "v3", "x"]),
        ("", ["v1", "v3", "x"]),
        ("$Latest", ["v1", "v2", "x"]),
    ] {
        let launches = tag("LaunchTemplate", &choice("lt-a", version));
        let account = Account { launches, members: members.clone(), machines: Vec::new() };
        assert_eq!(outdated(account, &[]).await, expected, "{version}");
    }
}

#[tokio::test]
async fn a_detached_or_reattached_instance_is_judged_by_its_tags() {
    let from = |id, version| {
        let item = |key, value| tag("item", &(tag("key", key) + &tag("value", value)));
        let tags = item("aws:ec2launchtemplate:id", "lt-a")
            + &item("aws:ec2launchtemplate:version", version);
        machine(id, "running", &tag("tagSet", &tags))
    };
    let account = Account {
        launches: tag("LaunchTemplate", &choice("lt-a", "$Latest")),
        members: vec![member("back", "InService", "")],
        machines: vec![from("back", "3"), from("old", "2"), machine("manual", "running", "")],
    };
    assert_eq!(outdated(account, &["old", "manual"]).await, ["manual", "old"]);
}

#[tokio::test]
async fn a_launch_configuration_is_compared_by_name() {
    let from = |name| member(name, "InService", &tag("LaunchConfigurationName", name));
    let launches = tag("LaunchConfigurationName", "new");
    let account = Account { launches, members: vec![from("new"), from("old")], machines: vec![] };
    assert_eq!(outdated(account, &[]).await, ["old"]);
}

#[tokio::test]
async fn a_mixed_policy_judges_an_instance_by_the_override_for_its_type() {
    let by_name = tag("LaunchTemplateSpecification", &tag("LaunchTemplateName", "b"));
    let members = vec![
        launched("arm", "m7g", "lt-b", "2"),
        launched("arm-from-base", "m7g", "lt-a", "3"),
        launched("dropped-type", "m4", "lt-a", "3"),
        launched("x86", "m7i", "lt-a", "3"),
        launched("x86-old", "m7i", "lt-a", "2"),
    ];
    let launches = mixed(&[tag("InstanceType", "m7i"), tag("InstanceType", "m7g") + &by_name]);
    let account = Account { launches, members, machines: Vec::new() };
    assert_eq!(outdated(account.clone(), &[]).await, ["arm-from-base", "dropped-type", "x86-old"]);

    let launches = mixed(&[tag("InstanceRequirements", "<VCpuCount><Min>2</Min></VCpuCount>")]);
    assert_eq!(outdated(Account { launches, ..account }, &[]).await, ["arm", "x86-old"]);
}

#[tokio::test]
async fn a_group_that_does_not_count_instances_is_refused() {
    for launches in [mixed(&[tag("WeightedCapacity", "4")]), tag("DesiredCapacityType", "vcpu")] {
        let (_fake, web) = serve(Account { launches, ..Account::default() }).await;
        assert_fails(web.try_refresh(&[]).await, "needs one that counts instances");
    }
}

#[tokio::test]
async fn a_spot_instance_needs_nothing_before_its_drain() {
    let spot = machine("i-1", "running", &tag("instanceLifecycle", "spot"));
    let machines = vec![spot, machine("i-2", "running", "")];
    let (fake, web) = serve(Account { machines, ..Account::default() }).await;
    for (id, requests) in [("i-1", 0), ("i-2", 1)] {
        web.call(pre_drain(id)).await.unwrap();
        assert_eq!(fake.count("ModifyInstanceAttribute"), requests);
    }
}
