"""The head's use of the store's folder, which may hang like any mount."""

import asyncio
import socket

from raybootd.agent.context import Context, Handlers
from raybootd.core.protocol.effects import ProveStore, UseStore
from raybootd.core.protocol.events import StoreProved, StoreUsed
from raybootd.errors import RaybootdError
from raybootd.host.threads import Lane
from raybootd.rayctl.store import STANDING, Store, Superseded, voters_of

LIMIT = 60.0
FENCE_PERIOD = 1.0


class HeadStore:
    def __init__(self, context: Context) -> None:
        plan, self._context = context.plan, context
        voters = voters_of(plan, socket.gethostname())
        self._store = Store(
            plan.settings.head_store or "", plan.cluster, context.me.compatibility.ray, voters
        )
        self._lane = Lane(LIMIT)
        self._proof_lane = Lane()
        self.handlers: Handlers = {
            UseStore: lambda effect: context.start(self._use(effect), "store"),
            ProveStore: self._prove,
        }

    async def _prove(self, effect: ProveStore) -> StoreProved:
        try:
            await self._proof_lane.run(
                self._store.prove, STANDING if self._context.plan.mode == "serve" else None
            )
        except RaybootdError as error:
            return StoreProved(str(error))
        except OSError as error:
            return StoreProved(f"cannot use the head store {self._store.root}: {error.strerror}")
        return StoreProved()

    async def _use(self, effect: UseStore) -> StoreUsed | None:
        store, lane, session, epoch = self._store, self._lane, effect.session, effect.epoch
        try:
            if effect.use == "prepare":
                return StoreUsed(effect, str(await lane.run(store.prepare, session, epoch)))
            if effect.use == "mark opened":
                await lane.run(store.mark_opened, session, epoch)
                lane.submit(store.prune, session)
                return StoreUsed(effect)
            while effect.use == "watch":
                await lane.run(store.stay_current, session, epoch)
                await asyncio.sleep(FENCE_PERIOD)
        except Superseded as error:
            return StoreUsed(effect, error=str(error), superseded_by=error.epoch)
        except RaybootdError as error:
            return StoreUsed(effect, error=str(error))
        except OSError as error:
            return StoreUsed(effect, error=f"cannot use the head store {store.root}: {error.strerror}")
        return None
