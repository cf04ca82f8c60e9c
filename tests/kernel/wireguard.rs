//! The mesh, where the kernel has WireGuard as a module.

use crate::machines::{Machine, Outside, eventually};
use crate::{Machines, exec, get, replica_on, settled};

fn is_the_kernels(machine: &Machine) {
    let link = machine.sh("ip -json -details link show tidewall0").json();
    assert_eq!(link[0]["linkinfo"]["info_kind"], "wireguard", "{link}");
    let programs = machine.try_sh("cat /proc/[0-9]*/comm").says("tidewall").stdout;
    assert!(!programs.contains("wireguard-go"), "{programs}");
}

pub fn the_kernel_carries_requests_encrypted(machines: &Machines, outside: &Outside) {
    machines.iter().for_each(is_the_kernels);
    let received = || -> u64 {
        machines[0].sh("wg show tidewall0 transfer | cut -f 2").stdout.trim().parse().unwrap()
    };
    let (before, row) = (received(), "a-row-of-the-database");
    exec(machines, "db", &format!("sh -c 'yes {row} | head -n 10000 >data/table'")).ok();
    // The edge takes it from the other machine, whichever replica of `web` asks, in packets of full size.
    let table = get(machines, "web", "/call?DB/read?data/table").ok().stdout;
    assert_eq!(table, format!("{row}\n").repeat(10_000));
    assert!(received() - before > table.len() as u64);
    assert!(!machines.iter().any(|machine| machine.has_carried(row)));

    // The control: a user's plain request shows in the capture.
    let edge = &machines[0].address;
    outside
        .try_sh(&format!(
            "curl -fsS -m 60 --noproxy '*' -H 'host: web.test' '{edge}/call?DB/read?data/table'"
        ))
        .ok();
    assert!(machines[0].has_carried(row) && !machines[1].has_carried(row));
}

pub fn it_is_back_after_a_reboot_without_the_coordinator(machines: &mut Machines) {
    let status = settled(machines);
    let [first, second] = [0, 1].map(|index| replica_on(&status, "web", &machines[index]));
    machines[0].sh("systemctl stop tidewall-agent tidewall-coordinator");
    machines[1].sh("systemctl stop tidewall-agent");
    machines[0].sh(&format!("curl -fsS -m 60 {}", second["address"])).says("v1 web");

    machines[1].reboot();
    eventually("the tunnel is back", || {
        let answer = machines[1].try_sh(&format!("curl -fsS -m 5 {}", first["address"]));
        if answer.stdout.starts_with("v1 web") { Ok(()) } else { Err(answer) }
    });
    is_the_kernels(&machines[1]);
    machines[0].sh("systemctl start tidewall-coordinator tidewall-agent");
    settled(machines);
}

/// The agent's unit may load no module itself, so the kernel must load that of TUN for it.
pub fn without_the_module_wireguard_go_takes_over(machines: &mut Machines) {
    machines[1].sh(
        "test ! -e /sys/module/tun; echo 'install wireguard /bin/false' >/etc/modprobe.d/none.conf",
    );
    machines[1].reboot();
    eventually("a request reaches the database again", || {
        let answer = get(machines, "web", "/call?DB/");
        if answer.stdout.starts_with("v1 db") { Ok(()) } else { Err(answer) }
    });
    settled(machines);
    machines[1].sh("test ! -e /sys/module/wireguard; systemctl is-active tidewall-mesh");
    machines[0].sh("tidewall mesh status").says("kernel").says("wireguard-go");
}
