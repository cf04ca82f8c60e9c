//! Several coordinators on one store in etcd: one leads, and the others stand by.

pub mod election;
pub mod enabling;
pub mod enrolment;
pub mod key_sharing;
pub mod peer_api;
pub mod standby;
pub mod updates;
