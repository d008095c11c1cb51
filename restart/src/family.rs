//! Plans the forks that give each process its parent, process group and session again.
//!
//! A session can only be inherited, and a group only joined while it has a member. So some children are forked before
//! their parent starts its own session, and stand-ins, which soon exit, take the places of leaders and parents that had gone.

use ckpt_core::image::Image;
use ckpt_core::process::Process;
use ckpt_core::types::TaskId;
use std::collections::{BTreeSet, HashMap, HashSet};

#[derive(Debug, Default)]
pub struct Member {
    pub id: TaskId,
    /// Its index in the image. The keeper and stand-ins have none.
    pub process: Option<usize>,
    pub starts_session: bool,
    pub starts_group: bool,
    /// The member whose group it joins.
    pub joins: Option<usize>,
    /// Whether it takes in orphans while the family is being made.
    pub adopts: bool,
    /// The members that it forks before it starts its session or group, and those that it forks afterwards.
    pub children: [Vec<usize>; 2],
}

/// The keeper comes first, then the image's processes in their order, then the stand-ins.
pub struct Family {
    pub members: Vec<Member>,
    pub by_id: HashMap<TaskId, usize>,
}

pub const KEEPER: usize = 0;

impl Family {
    pub fn plan(image: &Image) -> Self {
        let mut family = Self { members: Vec::new(), by_id: HashMap::new() };
        family.add(Member { id: image.surroundings.keeper, ..Member::default() });
        let groups: HashSet<TaskId> = image.processes.iter().filter_map(|process| process.group).collect();
        for (index, Process { id, session, .. }) in image.processes.iter().enumerate() {
            let (starts_session, starts_group) = (*session == Some(*id), groups.contains(id));
            family.add(Member { id: *id, process: Some(index), starts_session, starts_group, ..Member::default() });
        }
        let threads = image.live().flat_map(|(_, live)| &live.threads).map(|thread| thread.id);
        let sessions = image.processes.iter().filter_map(|process| process.session);
        let used: BTreeSet<TaskId> =
            family.by_id.keys().copied().chain(threads).chain(groups).chain(sessions).collect();
        let mut free = (2..).map(TaskId).filter(|id| !used.contains(id));

        // The session that each must be born in, where that matters. A leader's is that of its oldest children.
        let mut born_in: HashMap<TaskId, Option<TaskId>> = HashMap::new();
        for process in image.processes.iter().rev() {
            let own = if process.session == Some(process.id) {
                born_in.get(&process.id).copied()
            } else {
                Some(process.session)
            };
            let Some(session) = own else { continue };
            born_in.insert(process.id, session);
            let parent = family
                .process(image, process.parent)
                .filter(|parent| parent.session == Some(parent.id) && session != parent.session);
            if parent.is_some_and(|parent| !family.descends(image, session, parent.id)) {
                born_in.entry(process.parent).or_insert(session);
            }
        }
        for (process, index) in image.processes.iter().zip(1..) {
            let parent = family.by_id.get(&process.parent).copied().unwrap_or(KEEPER);
            let parents_session = family.process(image, process.parent).and_then(|parent| parent.session);
            let session = born_in.get(&process.id).copied().unwrap_or(parents_session);
            let before = family.members[parent].starts_session && born_in.get(&process.parent) == Some(&session);
            let forker = match session.filter(|_| session != parents_session && !before) {
                None => parent,
                Some(session) => {
                    family.members[parent].adopts = true;
                    match family.by_id.get(&session).copied() {
                        Some(leader) if family.members[leader].process.is_none() => leader,
                        Some(leader) => family
                            .add_child(leader, Member { id: free.next().unwrap_or_default(), ..Member::default() }),
                        None => {
                            family.add_child(parent, Member { id: session, starts_session: true, ..Member::default() })
                        }
                    }
                }
            };
            // A child that stayed in the group that the job was started in cannot join that later.
            let early = before
                || process.group.is_none()
                    && family.members[forker].starts_group
                    && !family.members[forker].starts_session;
            family.members[forker].children[usize::from(!early)].push(index);
        }
        for (process, index) in image.processes.iter().zip(1..) {
            let Some(group) = process.group.filter(|group| *group != process.id) else { continue };
            let leader = family.by_id.get(&group).copied();
            let leader = leader.unwrap_or_else(|| {
                family.add_child(index, Member { id: group, starts_group: true, ..Member::default() })
            });
            family.members[index].joins = Some(leader);
        }
        family
    }

    fn add(&mut self, member: Member) -> usize {
        self.by_id.insert(member.id, self.members.len());
        self.members.push(member);
        self.members.len() - 1
    }

    fn add_child(&mut self, parent: usize, member: Member) -> usize {
        let index = self.add(member);
        self.members[parent].children[1].push(index);
        index
    }

    fn process<'a>(&self, image: &'a Image, id: TaskId) -> Option<&'a Process> {
        image.processes.get(self.members[*self.by_id.get(&id)?].process?)
    }

    /// Whether the leader of `session` is a descendant of `ancestor`, which has then taken in an orphan from it.
    fn descends(&self, image: &Image, session: Option<TaskId>, ancestor: TaskId) -> bool {
        let leader = session.and_then(|leader| self.process(image, leader));
        std::iter::successors(leader, |process| self.process(image, process.parent))
            .any(|process| process.parent == ancestor)
    }

    pub fn highest_id(&self, image: &Image) -> i32 {
        let threads = image.live().flat_map(|(_, live)| &live.threads).map(|thread| thread.id);
        self.by_id.keys().copied().chain(threads).max().unwrap_or_default().0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ckpt_core::process::Life;

    #[test]
    fn any_image_that_decodes_has_a_plan() {
        let process = |[id, parent, group, session]: [i32; 4]| {
            let [group, session] = [group, session].map(|id| (id > 0).then_some(TaskId(id)));
            Process {
                id: TaskId(id),
                parent: TaskId(parent),
                group,
                session,
                name: "job".into(),
                life: Life::Zombie(0),
            }
        };
        let family = [[2, 1, 0, 0], [3, 2, 3, 3], [4, 3, 0, 0], [5, 3, 5, 5], [6, 3, 9, 5], [7, 1, 8, 8]];
        let mut image = Image { processes: family.map(process).into(), ..Image::default() };
        (image.surroundings.keeper, image.surroundings.top) = (TaskId(1), TaskId(2));
        ckpt_fuzz::run("process tree", 5000, &[image.encode().unwrap()], |bytes| {
            let Ok(image) = Image::decode(bytes) else { return false };
            let family = Family::plan(&image);
            assert!(family.members.len() <= 4 * image.processes.len() + 1);
            true
        });
    }
}
