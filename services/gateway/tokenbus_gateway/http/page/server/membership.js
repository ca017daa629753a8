// Follows one model's members from poll to poll, to tell which of them have left.

const SHOW_LEFT_MS = 15000;
const REJOIN_MS = 10000; // how long members may take to find a new scheduler

// A member gets a new id from a new scheduler, so it is known by its process.
const processKey = (member) => `${member.role} ${member.host} ${member.pid}`;
const isScheduler = (member) => member.role === "scheduler";

export class Membership {
  #present = [];
  #left = []; // each with its `leftTime`
  #rejoinDeadline = 0;
  #hadScheduler = true;

  /** Returns the members that have left lately, whether there is a scheduler, and whether it is a new one. */
  update(members, now) {
    const keys = new Set(members.map(processKey));
    const isAbsent = (member) => !keys.has(processKey(member));
    let lost = this.#present.filter(isAbsent);

    // The list of members is the scheduler's. When it goes, the others vanish from the list though they still run.
    const hasLostScheduler = lost.some(isScheduler);
    if (hasLostScheduler) lost = lost.filter(isScheduler);
    if (hasLostScheduler || !this.#hadScheduler) this.#rejoinDeadline = now + REJOIN_MS;

    const stillShown = this.#left.filter((member) => isAbsent(member) && now - member.leftTime < SHOW_LEFT_MS);
    this.#left = [...stillShown, ...lost.map((member) => ({ ...member, leftTime: now }))];
    this.#present = members;
    this.#hadScheduler = members.some(isScheduler);
    return { left: this.#left, hasScheduler: this.#hadScheduler, isRejoining: now < this.#rejoinDeadline };
  }
}
