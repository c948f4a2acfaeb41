// Builds each SPIR-V module that it is given with OpenCL, so that Mesa prints its listing. Nothing runs.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { PROGRAM_BUILD_LOG = 0x1183, MAX_MODULE = 1 << 24 };
static const unsigned long ANY_DEVICE = 0xffffffff;

int main(int argc, char **argv) {
  void *library = dlopen("libOpenCL.so.1", RTLD_NOW);
  if (!library) return puts(dlerror()), 1;
  int (*get_platforms)(unsigned, void **, unsigned *) = dlsym(library, "clGetPlatformIDs");
  int (*get_devices)(void *, unsigned long, unsigned, void **, unsigned *) = dlsym(library, "clGetDeviceIDs");
  void *(*create_context)(void *, unsigned, void **, void *, void *, int *) = dlsym(library, "clCreateContext");
  void *(*create_program)(void *, const void *, size_t, int *) = dlsym(library, "clCreateProgramWithIL");
  int (*build)(void *, unsigned, void **, const char *, void *, void *) = dlsym(library, "clBuildProgram");
  int (*build_info)(void *, void *, unsigned, size_t, void *, size_t *) = dlsym(library, "clGetProgramBuildInfo");

  void *platform, *device;
  if (get_platforms(1, &platform, NULL) || get_devices(platform, ANY_DEVICE, 1, &device, NULL))
    return puts("Mesa offers no device"), 1;
  void *context = create_context(NULL, 1, &device, NULL, NULL, NULL);

  char *buffer = malloc(MAX_MODULE);
  setvbuf(stdout, NULL, _IONBF, 0);  // Mesa prints to both streams
  for (int i = 1; i < argc; i++) {
    printf("\nMODULE %s\n", argv[i]);
    FILE *file = fopen(argv[i], "rb");
    void *program = create_program(context, buffer, fread(buffer, 1, MAX_MODULE, file), NULL);
    fclose(file);
    int failed = build(program, 1, &device, "", NULL, NULL);
    if (failed && !build_info(program, device, PROGRAM_BUILD_LOG, MAX_MODULE, buffer, NULL)) puts(buffer);
  }
}
