#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "line %d: %s fails; %s\n", __LINE__, #condition, distgemm_last_error()), exit(70)))
#define SUCCEEDS(call) EXPECT((call) == DISTGEMM_SUCCESS)
#define FAILS(call, status, words) EXPECT((call) == DISTGEMM_ERROR_##status && strstr(distgemm_last_error(), words))
