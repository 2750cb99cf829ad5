use proptest::prelude::*;

use super::*;

pub const ID: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
pub const UID: &str = "11111111-2222-3333-4444-555555555555";

impl Identity {
    /// `ID` and `UID` in the path stand for a container's id and a pod's; `U_ID` is the
    /// latter as a slice has it.
    pub fn of(path: &str) -> Self {
        let path = path.replace("U_ID", &UID.replace('-', "_")).replace("UID", UID);
        Self::of_literal(&path.replace("ID", ID))
    }

    fn of_literal(path: &str) -> Self {
        let mut identity = Self::root();
        let mut above = CgroupPath::root();
        for name in path.split('/').filter(|name| !name.is_empty()) {
            above = above.join(name.as_bytes());
            identity = identity.child(&above).unwrap_or(identity);
        }
        identity
    }
}

/// `expected` is the kind, runtime and name, and how many levels roll up.
fn check(path: &str, expected: &str) {
    let Identity { kind, runtime, name, path: top, .. } = Identity::of(path);
    let levels = path.matches('/').count() - top.to_string().matches('/').count();
    let runtime = runtime.unwrap_or("-");
    let name = name.as_deref().unwrap_or("-");
    assert_eq!(format!("{} {runtime} {name} {levels}", kind.as_str()), expected, "{path}");
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn every_collected_path_is_read_as_its_table_says() {
    let [table, field] = ["cgroup-paths.tsv", "field/cgroup-paths.tsv"].map(cgmeter_testing::data);
    for line in table.lines().skip(1).chain(field.lines().skip(1)) {
        let path = line.split('\t').next().unwrap();
        let found = Identity::of_literal(path);
        let pod = found.pod.as_deref();
        let columns = [
            Some(path),
            Some(found.kind.as_str()),
            found.runtime,
            found.container_id.as_deref(),
            pod.map(|pod| &*pod.uid),
            pod.map(|pod| pod.qos),
            found.unit.as_deref(),
            found.name.as_deref(),
        ];
        assert_eq!(columns.map(|column| column.unwrap_or("-")).join("\t"), line);
    }
    assert!(table.lines().count() > 50);
}

#[test]
fn each_runtime_is_known_in_its_other_layouts() {
    check("/custom-parent/ID/init", "container - - 1");
    check("/ci.slice/docker-ID.scope", "container docker - 0");
    check("/system.slice:docker:ID", "container docker - 0");
    check("/libpod_parent/ID/libpod-ID", "container podman - 0");
    check("/libpod_parent/ID/conmon", "monitor podman - 0");
    check("/kubepods/podUID/crio-conmon-ID", "monitor cri-o - 0");
    check("/kubepods/podUID/kata_ID/overhead", "sandbox kata - 1");
    check("/vc/kata_ID", "sandbox kata - 0");
    check("/lxc.payload/old/init.scope", "container lxc old 1");
    check("/lxc.monitor/204", "monitor lxc 204 0");
    check("/lxc.payload.a/lxc.payload.project_b.c/x", "container lxc project_b.c 1");
    check(r"/machine.slice/machine-a\x2db.scope/payload", "container systemd-nspawn a-b 0");
    check("/machine.slice/ci.scope/supervisor", "monitor systemd-nspawn ci 0");
    check(r"/machine.slice/machine-qemu\x2dweb\x2d1.scope", "vm libvirt-qemu web-1 0");
    check("/machine/web.libvirt-qemu/emulator", "vm libvirt-qemu web 1");
    check("/machine/lxc-77-7-up.libvirt-lxc", "container libvirt-lxc 7-up 0");
    check("/nomad/UID.web", &format!("job nomad {UID}.web 0"));
    check("/nomad.slice/reserve.slice/UID.a.b.scope", &format!("job nomad {UID}.a.b 0"));
    check("/slurm_cn07/uid_1000/job_42/step_0", "job slurm 42 1");
}

#[test]
fn a_tenant_below_a_service_is_a_workload_of_its_own() {
    check("/pbspro.service/jobid/88[3].head/orphan", "job pbs 88[3].head 1");
    check("/torque/17.head", "job torque 17.head 0");
    check("/a.service/htcondor/slot2_1.slice/slot2_1.scope", "job htcondor slot2_1 1");
    check("/htcondor/condor_var_lib_condor_execute_slot1@n7", "job htcondor slot1@n7 0");
    check("/garden/bad/00112233-4455-6677-8899-aabb/init", "container garden - 1");
    check("/container@git.service/payload/init.scope", "container systemd-nspawn git 1");
    check("/ecs/0a1b/0a1b-42", "container - - 0");
    check("/docker/buildkit/abcdefghijklmnopqrstuvwx1", "container docker - 0");
    check("/ci.slice/docker-abcdefghijklmnopqrstuvwx1.scope", "container docker - 0");
}

#[test]
fn lookalikes_are_not_taken_for_containers() {
    check("/libpod_parent/ID", "other - - 0");
    check("/docker/0ID", "other - - 0");
    check("/docker/buildx", "other - - 0");
    check("/backup-ID", "other - - 0");
    check("/machine.slice/libpod-ID.scope/payload", "container podman - 1");
    check("/burstable/podUID", "other - - 0");
    check("/kubepods/podcast", "other - - 0");
    check("/lxc.payload.", "other - - 0");
    check("/qemu.slice/backup.scope", "scope - backup 0");
    check("/a.service/jobid/7", "service - a 2");
    check("/a.service/htcondor/daemons", "service - a 2");
    check("/garden/good", "other - - 0");
    check("/batch/job_42", "other - - 0");
    check("/system.slice/slurmstepd.scope/system", "scope - slurmstepd 1");
}

#[test]
fn a_service_holds_what_is_below_it_unless_it_is_a_users_systemd() {
    check("/system.slice/systemd-udevd.service/udev", "service - systemd-udevd 1");
    check("/a.service/b.slice/c.service", "service - a 2");
    check("/user.slice/user@0.service/init.scope", "scope - init 0");
    check("/user.slice/user@0.service/plain", "service - user@0 1");
    check("/docker/ID/user.slice/user@0.service/a.service", "container docker - 3");
    check(r"/caf\xc3\xa9.service", "service - café 0");
    check(r"/a\xff.service", r"service - a\xff 0");
    check(r"/a\x.service", r"service - a\x 0");
}

#[test]
fn a_container_finds_its_pods_cgroup_wherever_it_is() {
    let pod_of = |path: &str| Identity::of(path).pod.unwrap().path.to_string();
    let slice = format!("kubepods-besteffort-pod{}.slice", UID.replace('-', "_"));
    let stray = format!("/system.slice/k3s.service/{slice}:cri-containerd:ID");
    assert_eq!(pod_of(&stray), format!("/kubepods.slice/kubepods-besteffort.slice/{slice}"));

    let kind = format!("/docker/{ID}/kubelet.slice/kubelet-kubepods.slice/kubelet-{slice}");
    assert_eq!(pod_of(&format!("{kind}/cri-containerd-ID.scope")), kind);
    assert_eq!(pod_of("/kubepods/podUID/ID/docker/ID"), format!("/kubepods/pod{UID}"));
}

proptest! {
    #![proptest_config(cgmeter_testing::seeded())]

    #[test]
    fn no_name_causes_a_panic_or_an_empty_one(
        path in r"(/(ID|UID|pod|kubepods|docker|machine|qemu|lxc|\.payload|\.libvirt|\.scope|\.slice|\\x|2d|7|é|[-_:.@]){1,6}){1,4}",
    ) {
        prop_assert_ne!(Identity::of(&path).name, Some(String::new()));
    }
}
