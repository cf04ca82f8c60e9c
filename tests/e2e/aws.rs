//! A coordinator with the `aws` provider, against moto's server on loopback.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::process::Command;

use kit::http::Connection;
use kit::{Ports, Running, eventually, until};

use crate::{run, scratch};

const ENVIRONMENT: [(&str, &str); 3] = [
    ("AWS_ACCESS_KEY_ID", "testing"),
    ("AWS_SECRET_ACCESS_KEY", "testing"),
    ("AWS_EC2_METADATA_DISABLED", "true"),
];

/// `form` starts with the action's name.
fn ask(moto: SocketAddr, service: &str, form: &str) -> String {
    // moto finds the service and the region in the signature, which it does not check.
    let headers = format!(
        "authorization: AWS4-HMAC-SHA256 Credential=setup/20260101/eu-west-1/{service}/aws4_request, \
         SignedHeaders=host, Signature=0\r\ncontent-type: application/x-www-form-urlencoded\r\n"
    );
    let mut connection = eventually("moto listens", || Connection::open(moto));
    connection.send("POST", &moto.to_string(), "/", &headers, &format!("Action={form}")).unwrap();
    let response = connection.receive().unwrap();
    assert_eq!(response.status, 200, "{form}: {}", response.body);
    response.body
}

fn instances(moto: SocketAddr, state: &str) -> BTreeSet<String> {
    let filter = format!("Filter.1.Name=instance-state-name&Filter.1.Value.1={state}");
    let answer = ask(moto, "ec2", &format!("DescribeInstances&{filter}"));
    let ids = answer.split("<instanceId>").skip(1);
    ids.map(|rest| rest.split('<').next().unwrap().into()).collect()
}

#[test]
fn min_grows_an_auto_scaling_group_and_hosts_that_never_join_are_terminated() {
    let python = kit::repository().join("target/moto/bin/python");
    assert!(python.exists(), "moto is not in target/moto: run `make test`");
    let (fleet, ports) = (scratch(), Ports::claim());
    let moto = SocketAddr::from(([127, 0, 0, 1], ports.first + 1));
    let mut command = Command::new(python);
    command.args(["-m", "moto.server", "-H", "127.0.0.1", "-p", &moto.port().to_string()]);
    command.env_clear().envs(ENVIRONMENT).env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false");
    let _moto = Running::start(command);
    let data = "LaunchTemplateData.ImageId=ami-12345678&LaunchTemplateData.InstanceType=t3.nano";
    ask(moto, "ec2", &format!("CreateLaunchTemplate&LaunchTemplateName=base&{data}"));
    ask(
        moto,
        "autoscaling",
        "CreateAutoScalingGroup&AutoScalingGroupName=web&MinSize=0&MaxSize=9&DesiredCapacity=0\
         &AvailabilityZones.member.1=eu-west-1a&LaunchTemplate.LaunchTemplateName=base\
         &LaunchTemplate.Version=$Default",
    );

    fleet.write(
        "coordinator.toml",
        format!(
            "state_dir = \"fleet\"\nport = {}\n[groups.web]\nprovider = \"aws\"\n\
             region = \"eu-west-1\"\nendpoint = \"http://{moto}\"\n",
            ports.first
        ),
    );
    let mut command = fleet.command(&["coordinator", "--settings", "coordinator.toml"]);
    command.env_clear().envs(ENVIRONMENT);
    let _coordinator = Running::start(command);
    fleet.status_once("the group is listed", |status| status["groups"][0]["desired"] == 0);

    fleet.apply("[group.web]\nmin = 2").ok();
    fleet.status_once("the group has grown", |status| status["groups"][0]["desired"] == 2);
    run(&fleet, "group ls").ok().says("it waits for 2 new hosts to join");
    let first = instances(moto, "running");
    assert_eq!(first.len(), 2);

    fleet.apply("[group.web]\nmin = 2\ndeadline = \"1s\"").ok();
    until("both are terminated", || instances(moto, "terminated").is_superset(&first));
    run(&fleet, "events").ok().says("no new host of group web joined within 1s");
}
