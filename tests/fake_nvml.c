/* A stand-in for as much of NVML as raybootd calls.
 *
 * $FAKE_GPUS is the count, $FAKE_GPU_CLIQUE their NVLink clique, and the file $FAKE_GPU_HOLDER may hold a pid.
 * Files in the folder $FAKE_GPU_FAULTS are faults: `hang`; `old`, a driver before 565; `xids`, to which lines "GPU XID"
 * are appended; each holding a number, `init` (its error), `action` (of GPU 1), `fabric` (its state) and `resets`; and,
 * each holding a GPU's index, `gone`, `new`, `lost`, `unknown`, `reset`, `row`, `pending`, `link`, `slow`, `capped` and `mig`.
 * Every process that has NVML open holds a shared lock on the folder.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

typedef struct { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned id, scope; long long time, latency; unsigned type, result; unsigned long long value; } Field;
typedef struct { void *device; unsigned long long type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned version; unsigned char cluster[16]; unsigned status, clique; unsigned char state; } Fabric;
typedef struct { char legacy[16]; unsigned domain, bus, device; } Pci;
enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, LOST = 15, UNKNOWN = 999 };
enum { LINKS = 4, INSTANCES = 2, INSTANCE = 100 };

static FILE *fault(const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("FAKE_GPU_FAULTS") ?: "/nonexistent", name);
  return fopen(path, "r");
}

static long number(const char *name, long otherwise) {
  FILE *file = fault(name);
  if (file) fscanf(file, "%ld", &otherwise), fclose(file);
  return otherwise;
}

static int has(void *handle, const char *name) { return number(name, -1) + 1 == (long)handle; }

static int state_of(void *handle) {
  for (FILE *file; (file = fault("hang")); usleep(100000)) fclose(file);
  return has(handle, "lost") ? LOST : has(handle, "unknown") ? UNKNOWN : SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
  flock(open(getenv("FAKE_GPU_FAULTS") ?: "/nonexistent", O_RDONLY | O_CLOEXEC), LOCK_SH);
  return number("init", SUCCESS);
}

int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = atoi(getenv("FAKE_GPUS")) - (number("gone", -1) >= 0); return SUCCESS; }

/* Those behind a GPU that is gone move up. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
  return state_of(*handle = (void *)(long)(index + 1 + (index >= number("gone", INSTANCE))));
}

int nvmlDeviceGetPciInfo_v3(void *handle, Pci *pci) { *pci = (Pci){.bus = 16 * (long)handle}; return SUCCESS; }
int nvmlDeviceGetTotalEnergyConsumption(void *handle, unsigned long long *energy) {
  *energy = 1000000 - number("resets", 0);
  return SUCCESS;
}

int nvmlDeviceGetName(void *handle, char *text, unsigned size) { strcpy(text, "NVIDIA H100"); return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "570.1"); return SUCCESS; }

int nvmlDeviceGetUUID(void *handle, char *text, unsigned size) {
  snprintf(text, size, "%s-%ld%s", (long)handle >= INSTANCE ? "MIG" : "GPU", (long)handle, has(handle, "new") ? "b" : "");
  return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count) { *count = has(handle, "mig") ? INSTANCES : 0; return SUCCESS; }
int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned slot, void **instance) {
  *instance = (void *)((long)handle * INSTANCE + slot);
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, Process *processes) {
  const char *name = getenv("FAKE_GPU_HOLDER");
  FILE *file = name ? fopen(name, "r") : NULL;
  unsigned pid, room = *count;
  *count = file && fscanf(file, "%u", &pid) == 1;
  if (file) fclose(file);
  if (*count > room) return INSUFFICIENT_SIZE;
  if (*count) processes[0] = (Process){.pid = pid, .memory = 1 << 30};
  return SUCCESS;
}

int nvmlDeviceGetFieldValues(void *handle, int count, Field *fields) {
  fields->result = fields->id == 230 && number("old", -1) < 0 ? SUCCESS : NOT_SUPPORTED;
  fields->value = has(handle, "reset") ?: (long)handle == 2 ? number("action", 0) : 0;
  return state_of(handle);
}

int nvmlDeviceGetRemappedRows(void *handle, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
  *corrected = 7, *uncorrected = 1, *pending = has(handle, "pending"), *failed = has(handle, "row");
  return SUCCESS;
}

/* The last link of each GPU is not cabled. */
int nvmlDeviceGetNvLinkState(void *handle, unsigned link, unsigned *active) {
  *active = link < LINKS - 1 && !(link == 1 && has(handle, "link"));
  return link < LINKS ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetCurrentClocksEventReasons(void *handle, unsigned long long *reasons) {
  *reasons = has(handle, "slow") * 0x40 | has(handle, "capped") * 0x4;
  return SUCCESS;
}

int nvmlDeviceGetGpuFabricInfoV(void *handle, Fabric *fabric) {
  if (!getenv("FAKE_GPU_CLIQUE")) return NOT_SUPPORTED;
  memset(fabric->cluster, 0xab, sizeof fabric->cluster);
  fabric->status = SUCCESS, fabric->clique = atoi(getenv("FAKE_GPU_CLIQUE")), fabric->state = number("fabric", 3);
  return SUCCESS;
}

/* Like NVML, it has no history: only Xids after the set was made count, and only of GPUs that are registered. */
static long xids_read;
static unsigned long long registered;

int nvmlEventSetCreate(void **set) {
  FILE *file = fault("xids");
  if (file) fseek(file, 0, SEEK_END), xids_read = ftell(file), fclose(file);
  *set = &xids_read;
  return SUCCESS;
}

int nvmlDeviceRegisterEvents(void *handle, unsigned long long types, void *set) {
  registered |= types & 0x8 ? 1ULL << (long)handle : 0;
  return SUCCESS;
}

int nvmlEventSetWait_v2(void *set, Event *event, unsigned milliseconds) {
  for (unsigned waited = 0;; waited += 100, usleep(100000)) {
    FILE *file = fault("xids");
    long index, xid;
    int found = file && !fseek(file, xids_read, SEEK_SET) && fscanf(file, "%ld %ld", &index, &xid) == 2;
    if (found) xids_read = ftell(file);
    if (file) fclose(file);
    if (found && registered >> (index + 1) & 1) {
      *event = (Event){.device = (void *)(index + 1), .type = 0x8, .data = xid};
      return SUCCESS;
    }
    if (!found && waited >= milliseconds) return TIMEOUT;
  }
}
