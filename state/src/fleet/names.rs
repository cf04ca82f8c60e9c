//! Projects as name spaces. People call a service `NAME` or `NAME.PROJECT`, and the store files it
//! under one of the two for life: the bare one, unless a namesake was there first. Its user, its
//! folders and its backend go by that *stored name*.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Included};

use shared::base::ids::{ProjectName, ServiceName, Slot};
use shared::base::text::joined;
use shared::spec::backup::Subject;
use shared::spec::secret::SecretName;
use shared::spec::volume::{SlotId, VolumeId};
use shared::wire::Problem;

use super::{Fleet, bad_request};
use crate::records::Volume;

impl Fleet {
    /// With copies, from that name on.
    fn volumes_from(&self, service: &ServiceName) -> impl Iterator<Item = &Volume> + use<'_> {
        let first = "0".parse().map(|name| SlotId::new(service, Slot(0)).volume(&name));
        first.into_iter().flat_map(|first| self.volumes.range(first..)).map(|(_, it)| it)
    }

    fn has_data_under(&self, stored: &ServiceName) -> bool {
        self.volumes_from(stored).next().is_some_and(|it| it.id.service == *stored)
    }

    fn is_taken(&self, stored: &ServiceName) -> bool {
        self.services.contains_key(stored) || self.has_data_under(stored)
    }

    /// Also of a removed service that has left data.
    pub fn project_of(&self, stored: &ServiceName) -> Option<ProjectName> {
        let left = || {
            let mut own = self.volumes_from(stored).take_while(|it| it.id.service == *stored);
            own.find_map(|it| it.left_by.clone())
        };
        self.service(stored).map(|it| it.project.clone()).or_else(|| stored.project()).or_else(left)
    }

    /// The stored names of the services that have that bare name.
    fn services_named(&self, bare: &ServiceName) -> impl Iterator<Item = &ServiceName> {
        let (first, end) = (format!("{bare}."), format!("{bare}/"));
        let full = self.services.range::<str, _>((Included(&*first), Excluded(&*end)));
        self.services.get_key_value(bare).into_iter().chain(full).map(|(stored, _)| stored)
    }

    /// The same, with removed services that have left data.
    fn namesakes(&self, bare: &ServiceName) -> BTreeSet<ServiceName> {
        let first = "0".parse().map(|project| bare.within(&project));
        let full = first.iter().flat_map(|it| self.volumes_from(it)).map(|it| &it.id.service);
        let left = full.take_while(|it| it.bare() == *bare);
        let left = left.chain(Some(bare).filter(|it| self.has_data_under(it)));
        self.services_named(bare).chain(left).cloned().collect()
    }

    /// Where the project's service of that name is filed, or would be.
    pub fn name_in(&self, project: &ProjectName, name: &ServiceName) -> ServiceName {
        let bare = name.bare();
        if self.service(&bare).is_some_and(|it| it.project == *project) {
            return bare;
        }
        let full = bare.within(project);
        let is_free = if self.is_taken(&bare) {
            self.project_of(&bare).is_none_or(|owner| owner == *project)
        } else {
            self.namesakes(&bare).is_empty()
        };
        if is_free && !self.is_taken(&full) { bare } else { full }
    }

    pub fn full_name(&self, stored: &ServiceName) -> ServiceName {
        stored.within(&self.project_of(stored).unwrap_or_default())
    }

    /// The shortest that every command takes for it.
    pub fn unique_name(&self, stored: &ServiceName) -> ServiceName {
        let namesakes = self.namesakes(&stored.bare());
        match namesakes.len() {
            _ if !namesakes.contains(stored) => stored.clone(),
            1 => stored.bare(),
            _ => self.full_name(stored),
        }
    }

    pub fn unique_slot(&self, id: &SlotId) -> SlotId {
        SlotId::new(&self.unique_name(&id.service), id.slot)
    }

    pub fn unique_volume(&self, id: &VolumeId) -> VolumeId {
        VolumeId { service: self.unique_name(&id.service), ..id.clone() }
    }

    pub fn unique_subject(&self, subject: &Subject) -> Subject {
        subject.slot().map_or(subject.clone(), |it| Subject::Slot(self.unique_slot(it)))
    }

    /// What its backups are filed under. Another fleet must find them, so that cannot depend on which
    /// namesake came first.
    pub fn name_in_backups(&self, stored: &ServiceName) -> ServiceName {
        let full = self.full_name(stored);
        if full.project() == Some(ProjectName::default()) { full.bare() } else { full }
    }

    /// The stored name for what an operator has typed. One that nothing has stays as it is.
    pub fn find_service(&self, typed: &ServiceName) -> Result<ServiceName, Problem> {
        let running: BTreeSet<_> = self.services_named(typed).cloned().collect();
        if typed.project().is_some() || running.is_empty() {
            return self.find_owner_of_data(typed);
        }
        self.the_only(typed, running)
    }

    /// The same for a command about data, which a removed service may have left.
    pub fn find_owner_of_data(&self, typed: &ServiceName) -> Result<ServiceName, Problem> {
        let Some(project) = typed.project() else {
            return self.the_only(typed, self.namesakes(typed));
        };
        let stored = self.name_in(&project, typed);
        Ok(if self.is_taken(&stored) { stored } else { typed.clone() })
    }

    fn the_only(
        &self,
        typed: &ServiceName,
        mut found: BTreeSet<ServiceName>,
    ) -> Result<ServiceName, Problem> {
        if found.len() > 1 {
            let names = joined(found.iter().take(10).map(|it| self.full_name(it)), " or ");
            return Err(bad_request(format_args!("several projects have a {typed}; say {names}")));
        }
        Ok(found.pop_first().unwrap_or_else(|| typed.clone()))
    }

    /// What a service of the project gets for that name: the project's own, or else a shared one.
    pub fn secret_in(&self, project: &ProjectName, name: &SecretName) -> SecretName {
        let (own, bare) = (name.within(project), name.bare());
        let in_force = |name| self.secret(name).filter(|it| it.current.is_some());
        let has_it = || {
            let mut services =
                self.services_of_project(project).iter().filter_map(|it| self.service(it));
            services.any(|it| it.spec.run.secret_versions.contains_key(&bare))
        };
        match (in_force(&own), in_force(&bare)) {
            (None, Some(it)) if it.project.as_ref().is_none_or(|it| it == project) || has_it() => {
                bare
            }
            (None, None) if *project == ProjectName::default() => bare,
            _ => own,
        }
    }

    /// The stored name of the secret that a command means.
    pub fn find_secret(
        &self,
        typed: &SecretName,
        project: Option<&ProjectName>,
    ) -> Result<SecretName, Problem> {
        let in_force = self.secret(typed).filter(|it| it.current.is_some());
        if let Some(project) = project {
            let is_own = in_force.is_some_and(|it| it.project.as_ref() == Some(project));
            return Ok(if is_own { typed.clone() } else { typed.within(project) });
        }
        let owned = self.secrets().filter(|it| in_force.is_none() && it.name.bare() == *typed);
        match &owned.collect::<Vec<_>>()[..] {
            [] => Ok(typed.clone()),
            [only] => Ok(only.name.clone()),
            several => Err(bad_request(format_args!(
                "several projects have a secret {typed}; give --project {}",
                joined(several.iter().take(10).flat_map(|it| &it.project), " or ")
            ))),
        }
    }
}
