//! moto's server, and requests to it that go round the provider.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use transport::client::in_flight;

use super::repository;

/// The kernel picks the port. Standard input closes if the test is killed, and that ends moto too.
const SERVE: &str = "
import logging, sys
from moto.server import ThreadedMotoServer
logging.getLogger('werkzeug').setLevel(logging.ERROR)
server = ThreadedMotoServer('127.0.0.1', 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
";

pub struct Moto {
    pub url: String,
    http: reqwest::Client,
    process: Child,
}

impl Moto {
    pub async fn start() -> Self {
        let dir = repository().join("target/moto");
        assert!(dir.join("installed").exists(), "moto is not in target/moto: run `make test`");
        transport::pki::tls::provider();
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let process = Command::new(dir.join("bin/python"))
            .args(["-c", SERVE])
            .env_clear()
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
            .envs(super::KEYS)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut moto = Self { url: String::new(), http, process: process.unwrap() };
        let port = BufReader::new(moto.process.stdout.as_mut().unwrap()).lines().next();
        moto.url = format!("http://127.0.0.1:{}", port.expect("moto did not start").unwrap());

        // moto loads a service when it is first used, which can outlast the provider's patience.
        let data =
            "LaunchTemplateData.ImageId=ami-12345678&LaunchTemplateData.InstanceType=t3.nano";
        moto.ask("ec2", &format!("CreateLaunchTemplate&LaunchTemplateName=base&{data}")).await;
        moto.ask("autoscaling", "DescribeAutoScalingGroups").await;
        moto
    }

    /// `form` starts with the action's name.
    pub async fn ask(&self, service: &str, form: &str) -> String {
        // moto finds the service and the region in the signature, which it does not check.
        let signature = format!(
            "AWS4-HMAC-SHA256 Credential=setup/20260101/eu-west-1/{service}/aws4_request, \
             SignedHeaders=host, Signature=0"
        );
        let request = self
            .http
            .post(&self.url)
            .header("authorization", signature)
            .header("content-type", "application/x-www-form-urlencoded")
            .body(format!("Action={form}"));
        let response = in_flight::send(request).await.unwrap();
        let (status, body) = (response.status(), response.text().await.unwrap());
        assert!(status.is_success(), "{form}: {body}");
        body
    }

    pub async fn create_group(&self, name: &str, desired: u32) {
        let form = format!(
            "CreateAutoScalingGroup&AutoScalingGroupName={name}&MinSize=0&MaxSize=9\
             &DesiredCapacity={desired}&AvailabilityZones.member.1=eu-west-1a\
             &LaunchTemplate.LaunchTemplateName=base&LaunchTemplate.Version=$Default"
        );
        self.ask("autoscaling", &form).await;
    }

    /// From here on, moto checks each request's signature and permissions.
    pub async fn enforce_iam(&self) {
        let request = self.http.post(format!("{}/moto-api/reset-auth", self.url));
        let response =
            in_flight::send(request.header("content-type", "text/plain").body("0")).await;
        assert!(response.unwrap().status().is_success());
    }
}

impl Drop for Moto {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The text of the first such element.
pub fn element<'a>(xml: &'a str, name: &str) -> &'a str {
    let (_, rest) = xml.split_once(&format!("<{name}>")).unwrap_or_else(|| panic!("{xml}"));
    rest.split('<').next().unwrap()
}
